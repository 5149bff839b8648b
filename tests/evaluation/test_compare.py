import numpy as np
import pytest
import tiny
import torch
from scipy.spatial.distance import cosine, jensenshannon

from unlearn_lab.evaluation.compare import js_divergence, weight_gaps
from unlearn_lab.evaluation.predictions import predict
from unlearn_lab.evaluation.scores import macro_f1, scores
from unlearn_lab.models.base import Base
from unlearn_lab.models.rows import Rows
from unlearn_lab.tasks import frozen_encoder
from unlearn_lab.tasks.classifier import Classifier
from unlearn_lab.tasks.kinds import task_for

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", ["gpt_neo", "distilbert"])
def test_js_divergence_equals_scipys(family):
    a, b, rows = tiny.model(family), tiny.model(family, seed=1), tiny.records(family)
    p, q = (torch.cat([tiny.plain_log_probs(model, row)[0] for row in rows]).exp() for model in (a, b))
    value, _ = js_divergence(a, b, task_for(a), Rows.collect(rows, text=True))
    assert value == pytest.approx(np.mean(jensenshannon(p, q, axis=1) ** 2), rel=1e-4)


def test_weight_cosines_by_layer_group():
    a, b = tiny.model("distilbert"), tiny.model("distilbert", seed=1)
    marks = {
        "embedding": "embeddings.",
        "1": "layer.0.",
        "2": "layer.1.",
        "3": "layer.2.",
        "head": "classifier.",
        "all": "",
    }

    def flat(model, mark):
        return torch.cat([p.flatten() for name, p in model.named_parameters() if mark in name]).double()

    assert weight_gaps(a, b)["cosine"] == pytest.approx(
        {g: 1 - cosine(flat(a, mark), flat(b, mark)) for g, mark in marks.items()}
    )


def test_the_distance_of_each_layers_weights():
    a, b = tiny.model(), tiny.model()
    for parameter in b.transformer.h[1].parameters():
        parameter.data += 0.5
    found = weight_gaps(a, b)["distance"]
    assert [found[layer] for layer in ("1", "2", "3")] == pytest.approx([0, 0.5, 0])


def test_accuracy_and_f1():
    assert macro_f1(np.array([0, 0, 0, 1]), np.array([0, 0, 2, 1])) == pytest.approx((0.8 + 1 + 0) / 3)
    network, rows = tiny.model("distilbert"), tiny.records("distilbert")
    right = np.array([tiny.plain_log_probs(network, row)[0].argmax() == row["labels"] for row in rows])
    found = predict(network, task_for(network), Rows.collect(rows, text=True))
    loss, accuracy, _ = scores(found, "test", Classifier.scores)
    assert loss.value == pytest.approx(-np.mean([tiny.plain_log_probs(network, row)[1] for row in rows]), rel=1e-5)
    assert (accuracy.value, accuracy.stderr) == pytest.approx((right.mean(), right.std(ddof=1) / 6**0.5))


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_a_head_on_stored_features_is_the_whole_classifier(family):
    network, rows = tiny.model(family), tiny.records(family)
    encoder, head = frozen_encoder.split(Base(network, frozenset()))
    found = head.template(inputs_embeds=frozen_encoder.features(encoder.template, tiny.batch(rows))).logits.log_softmax(
        -1
    )
    torch.testing.assert_close(found, torch.cat([tiny.plain_log_probs(network, row)[0] for row in rows]))
    assert all("classifier" in name for name in head.template.state_dict())
