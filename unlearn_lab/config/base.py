"""What all groups of settings share: their base class, the types of their values, and their error messages."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from unlearn_lab.errors import UserError


def listed(value: Any) -> Any:
    """Let a user type one value where a list is expected."""
    return [value] if isinstance(value, str | int | float) else value


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, lt=1)]
Tokens = Annotated[int, Field(ge=2, le=2**20)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Rank = Annotated[int, Field(ge=1, le=4096)]
Limit = Annotated[int, Field(ge=0, le=10**12)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]  # results hold it as a 64-bit integer
Names = Annotated[tuple[str, ...], BeforeValidator(listed)]


class Settings(BaseModel):
    """A group of settings. The sentence under each field says what it means."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def explain(error: ValidationError, prefix: tuple[str, ...] = ()) -> UserError:
    """Turn pydantic's error into a UserError with one line for each bad setting, under the name that the user types."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        # Pydantic also puts the type names of a union's branches in the location, and users never type those.
        path = [str(part) for part in problem["loc"] if not re.search(r"\[|^(constrained-|str$|int$)", str(part))]
        key, message = ".".join([*prefix, *path]), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            line = f"{key} is not a setting. `--cfg job` lists them all."
        elif problem["type"] == "missing":
            line = f"{key} is not set."
        elif problem["type"] == "value_error":
            line = f"{key}: {message}" if key else message
        else:
            line = f"{key}={problem['input']}: {message.replace('Input should', 'it should')}."
        lines.setdefault(key, line)
    # If the fault lies inside a setting, as in one entry of a dict, a complaint about the whole setting would mislead.
    return UserError("\n".join(line for key, line in lines.items() if not any(k.startswith(f"{key}.") for k in lines)))
