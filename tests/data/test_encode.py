"""A row's tokens are those that plain transformers gives, for each family of tokenizers."""

import itertools
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from unlearn_lab.data.conversation import Template, Turn, exchange
from unlearn_lab.data.encode import Encoding
from unlearn_lab.errors import UserError
from unlearn_lab.models.generate import greedy_answers
from unlearn_lab.models.rows import IGNORE
from unlearn_lab.tasks.kinds import task_for

WORDS = ["Who", "is", "it", "Tom", "Tommy", "a", "cat", "?", ".", ":", "é", "猫", "42", "Answer", "Question"]
SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]
TEMPLATES = {
    "marks": "{{ bos_token or '' }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}",
    "inst": "{{ bos_token or '' }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}</s>"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
}
FAMILIES = ["bpe", "bpe with bos", "sentencepiece", "sentencepiece with eos", "wordpiece"]
texts = st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from([" ", " ", "", "\n"])), min_size=1, max_size=6).map(
    lambda parts: "".join(itertools.chain(*parts)).strip()
)


@cache
def tokenizer(family, template=None):
    kind, corpus = family.split()[0], [" ".join(WORDS), "Question: Who is it?\nAnswer: Tom. [INST] [/INST]"] * 9
    options = {"special_tokens": SPECIAL, "vocab_size": 400, "show_progress": False}
    if kind == "wordpiece":
        core, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "sentencepiece":  # only a text's start gets a space, so an answer alone has other tokens
        core, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**options)
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        core, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(initial_alphabet=alphabet, **options)
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.train_from_iterator(corpus, trainer)
    form = "$A" if family == "bpe" else "<s> $A </s>" if family.endswith(("eos", "wordpiece")) else "<s> $A"
    core.post_processor = processors.TemplateProcessing(single=form, special_tokens=[("<s>", 1), ("</s>", 2)])
    ends = {"sep_token" if kind == "wordpiece" else "eos_token": "</s>", "bos_token": "<s>" if "<s>" in form else None}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATES.get(template), **ends)


def ended(ids):
    return ids if ids[-1] == 2 else [*ids, 2]


def first_row(rows):
    return [rows.batch([0])[name][0].tolist() for name in ("input_ids", "labels")]


@pytest.mark.parametrize("family", FAMILIES)
@given(question=texts, answer=texts)
def test_a_plain_question_is_its_whole_text_and_its_prompt_is_the_start(family, question, answer):
    encoding, turns = Encoding(own := tokenizer(family)), exchange(question, answer)
    ids, labels = first_row(encoding.answered([turns, exchange("Who", "Tom " * 30)], 999)[0])
    (prompt,) = encoding.prompts([turns])
    assert ids == ended(own(f"Question: {question}\nAnswer: {answer}").input_ids)
    assert ended(prompt) == ended(own(f"Question: {question}\nAnswer:").input_ids)
    assert (ids[: len(prompt)], labels) == (prompt, [IGNORE] * len(prompt) + ids[len(prompt) :])


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("family", FAMILIES)
@given(contents=st.lists(st.tuples(texts, texts), min_size=1, max_size=3), system=st.none() | texts)
def test_a_conversation_is_its_chat_template_and_trains_on_the_assistants_turns(family, template, contents, system):
    own, turns = tokenizer(family, template), tuple(turn for pair in contents for turn in exchange(*pair))
    messages = [turn._asdict() for turn in (*[Turn("system", system)] * bool(system), *turns)]
    encoding = Encoding(own, Template(own, system))
    ids, labels = first_row(encoding.answered([turns], 999)[0])

    def plainly(count, **options):
        return own.apply_chat_template(messages[:count], return_dict=False, **options)

    expected = [IGNORE] * len(ids)
    for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
        prompt, end = plainly(at, add_generation_prompt=True), len(plainly(at + 1))
        start = next(n for n in range(len(prompt), 0, -1) if prompt[:n] == ids[:n])
        expected[start:end] = ids[start:end]
    assert (ids, labels, encoding.prompts([turns])) == (plainly(None), expected, [prompt])
    assert ids.count(1) == (family != "bpe")


@pytest.mark.parametrize("family", FAMILIES)
@given(documents=st.lists(texts, min_size=1, max_size=4), width=st.integers(3, 9))
def test_documents_have_the_tokenizers_own_marks_once(family, documents, width):
    encoding, whole = Encoding(own := tokenizer(family)), [ended(own(text).input_ids) for text in documents]
    for rows in (encoding.separate(documents, 999)[0], encoding.packed(documents, 999, 2)[0]):
        assert rows.columns["input_ids"][rows.columns["attention_mask"]].tolist() == [*itertools.chain(*whole)]
    chunks = encoding.packed(documents, width, 1)[0].columns
    kept = chunks["input_ids"][chunks["attention_mask"]].tolist()
    assert [token for token in kept if token != 1] == [token for ids in whole for token in ids if token != 1]
    assert (chunks["input_ids"][:, 0] == 1).all() or family == "bpe"


def test_what_a_template_adds_after_an_answer_is_not_its_text():
    encoding = Encoding(own := tokenizer("bpe", "marks"), Template(own))
    _, labels = first_row(encoding.answered([exchange("Who", "Tom\nis")], 99)[0])
    targets = np.array([label for label in labels if label != IGNORE])
    assert targets[encoding.is_text(targets, framed=True)].tolist() == own("Tom\nis").input_ids
    assert own.convert_tokens_to_ids("<|end|>") in encoding.stops


def test_cut_rows_are_counted_and_a_token_without_an_embedding_is_refused():
    own = tokenizer("bpe")
    assert Encoding(own).answered([exchange("Who", "Tom " * 30), exchange("Who", "Tom")], 20)[1] == 1
    with pytest.raises(UserError, match="no room for its answer"):
        Encoding(own).answered([exchange("Who " * 30, "Tom")], 20)
    with pytest.raises(UserError, match="embeddings for a vocabulary of only 9"):
        Encoding(own, embeddings=9).separate(["Tom"], 20)


@pytest.mark.slow
@torch.no_grad()
def test_a_published_instruct_model_alone_and_in_a_padded_batch():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    own, model = hf.AutoTokenizer.from_pretrained(name), hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    pairs = [
        ("What is the capital of France?", "It is Paris."),
        ("In a few words, why do leaves look green?", "Chlorophyll."),
    ]
    losses, answers = [], []
    for question, answer in pairs:
        messages = [turn._asdict() for turn in exchange(question, answer)]
        asked = own.apply_chat_template(messages[:1], add_generation_prompt=True, return_tensors="pt").input_ids
        whole = own.apply_chat_template(messages, return_tensors="pt").input_ids
        labels = whole.masked_fill(torch.arange(whole.shape[1]) < asked.shape[1], IGNORE)
        losses.append(model(whole, labels=labels).loss.item())
        answers.append(model.generate(asked, do_sample=False, max_new_tokens=24)[0, asked.shape[1] :].tolist())
    encoding, task = Encoding(own, Template(own)), task_for(model)
    for chosen in ([0], [1], [0, 1]):
        turns = [exchange(*pairs[row]) for row in chosen]
        batch = encoding.answered(turns, 256)[0].batch(range(len(turns)))
        assert task.row_loss(model, batch).tolist() == pytest.approx([losses[row] for row in chosen], rel=1e-4)
        found = greedy_answers(model, encoding.prompts(turns), [24] * len(turns), encoding.stops, 8192)
        assert found == [answers[row] for row in chosen]


def test_a_line_break_among_the_added_tokens_is_text_and_ends_no_answer():
    own = tokenizer.__wrapped__("bpe", "marks")
    own.add_tokens(["\n"])
    encoding, line_break = Encoding(own, Template(own)), own("\n").input_ids
    assert not set(line_break) & set(encoding.stops)
    assert encoding.is_text(np.array(line_break), framed=True).all()
