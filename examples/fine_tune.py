"""Fine-tune a pretrained Hugging Face model to tell which of Python's help topics a line is from.

    python examples/fine_tune.py [MODEL]

It needs `pip install transformers`. The model is MiniLM by default, or any name or folder that it loads.
"""

import sys
from functools import partial
from pydoc_data.topics import topics

import lightning
import torch
import transformers

import tn_lightning as tnl

SUBJECTS = ("string-methods", "debugger", "compound", "specialnames")


def sentences() -> list[dict]:
    """Return lines of four of Python's help topics, each with the number of its topic."""
    return [
        {"text": line, "labels": label}
        for label, subject in enumerate(SUBJECTS)
        for line in [each.strip() for each in topics[subject].splitlines() if len(each.split()) > 7][:200]
    ]


def main(name: str = "sentence-transformers/all-MiniLM-L6-v2", lr: float = 1e-4) -> float:
    lightning.seed_everything(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(SUBJECTS))

    def tokenize(sample: dict) -> dict:
        return {**tokenizer(sample["text"], truncation=True), "labels": sample["labels"]}

    parts = (
        tnl.TableDataset(sentences()).transform(tokenize).shuffle(seed=0).split({"train": 0.8, "test": 0.2})
    )
    data = tnl.DataModule(
        train=parts["train"],
        test=parts["test"],
        batch_size=16,
        collate_fn=transformers.DataCollatorWithPadding(tokenizer),
    )
    engine = tnl.OptimEngine(
        network.train(),  # `from_pretrained` leaves dropout off.
        tnl.ModelLoss(),
        optimizer=torch.optim.AdamW,
        scheduler=partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=lr),
        meters={"error": tnl.ClassErrorMeter()},
    )
    trainer = lightning.Trainer(max_epochs=3, devices=1, gradient_clip_val=1.0)
    trainer.fit(engine, data)
    return trainer.test(engine, data)[0]["test/error"]


if __name__ == "__main__":
    main(*sys.argv[1:2])
