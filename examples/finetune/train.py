"""Fine-tune MiniLM to tell which team a support ticket is for. Nothing here knows of meshpeer."""

import argparse
import itertools
import json
import random
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

# Made-up tickets. The last problem of each team is kept out of training, to test on.
PROBLEMS = {
    "billing": [
        "I was charged twice",
        "the invoice has the wrong amount",
        "my card was declined",
        "the price went up",
        "I am still waiting for a refund",
    ],
    "delivery": [
        "the parcel has not arrived",
        "the courier left it at the wrong door",
        "tracking has not moved for days",
        "the box was crushed in transit",
        "my package is a week late",
    ],
    "account": [
        "I forgot my password",
        "the sign-in code never comes",
        "my profile is locked",
        "I want to change my user name",
        "I cannot log in",
    ],
}
OPENINGS = "Hello, ", "Help: ", "Since Monday ", "Sorry, but ", ""
ENDINGS = ".", ". Please look into it.", ", again!", ". What can I do?"


def tickets(tokenizer, problems_to_take):
    rows = [
        {**tokenizer(opening + problem + ending), "label": label}
        for label, problems in enumerate(PROBLEMS.values())
        for opening, problem, ending in itertools.product(OPENINGS, problems[problems_to_take], ENDINGS)
    ]
    random.Random(0).shuffle(rows)
    return rows


def accuracy(result):
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSequenceClassification.from_pretrained(
        arguments.model, id2label=dict(enumerate(PROBLEMS))
    )
    settings = TrainingArguments(
        output_dir="checkpoints",
        max_steps=arguments.steps,
        learning_rate=1e-4,
        logging_steps=10,
        save_steps=20,
        save_total_limit=2,
    )
    trainer = Trainer(
        model,
        settings,
        processing_class=tokenizer,
        train_dataset=tickets(tokenizer, slice(None, -1)),
        eval_dataset=tickets(tokenizer, slice(-1, None)),
        compute_metrics=accuracy,
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint("checkpoints"))
    trainer.save_model("model")
    metrics = trainer.evaluate()
    Path("metrics.json").write_text(json.dumps(metrics))
    print(f"accuracy on problems that it has not seen: {metrics['eval_accuracy']:.0%}")


if __name__ == "__main__":
    main()
