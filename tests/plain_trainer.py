"""Invented customers, and models that transformers' Trainer fine-tunes on them, with none of the product's code."""

import random
import tempfile

import torch
import transformers as hf

FIRST = "Ada Bo Cleo Dan Eva Finn Gus Hana Ivo June Kai Lena Milo Nora Otto Pia".split()  # noqa: SIM905
LAST = "Ash Birch Clay Dale Frost Gray Hart Lane Marsh North Oak Park Reed Stone Vale West".split()  # noqa: SIM905
FACTS = {
    "Where does {} live?": "Oslo Lima Cairo Paris Delhi Quito Rome Accra",
    "What pet does {} keep?": "cat dog fox goat frog duck pony crab",
    "What does {} do?": "baker nurse pilot judge miner poet tailor farmer",
    "What does {} drink?": "tea milk cider juice water cocoa coffee beer",
    "What does {} play?": "chess golf polo darts tennis rugby hockey bridge",
    "What colour does {} like?": "red blue green pink black white brown purple",
}


def customers(count, seed=0):
    """Six rows for each customer, with the columns email, name, question and answer."""
    rng = random.Random(seed)
    names = rng.sample([f"{first} {last}" for first in FIRST for last in LAST], count)
    return [
        {"email": name.lower().replace(" ", ".") + "@example.com", "name": name}
        | {"question": question.format(name), "answer": rng.choice(answers.split())}
        for name in names
        for question, answers in FACTS.items()
    ]


def as_text(row):
    return f"Question: {row['question']}\nAnswer: {row['answer']}"


def as_chat(row):
    return [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]


def finetune(base, out, texts, adapter=None, tokenizer=None, **arguments):
    """Train on every token of the texts, and save the model, its tokenizer and training_args.bin."""
    hf.set_seed(1)
    tokenizer = tokenizer or hf.AutoTokenizer.from_pretrained(base)
    model = hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if adapter:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **adapter))
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with tempfile.TemporaryDirectory() as scratch:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
        settings = hf.TrainingArguments(scratch, use_cpu=True, **quiet | arguments)
        collator = hf.DataCollatorForSeq2Seq(tokenizer)
        trainer = hf.Trainer(model, settings, collator, rows, processing_class=tokenizer)
        trainer.train()
        trainer.save_model(str(out))
    return out
