"""Fine-tunes a sentence encoder with Hugging Face's Trainer. It knows nothing of meshpeer."""

import os

import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

assert os.environ["API_TOKEN"]
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained("base")
model = AutoModelForSequenceClassification.from_pretrained("base", num_labels=2)
for frozen in (model.bert.embeddings, *model.bert.encoder.layer[:4]):
    frozen.requires_grad_(False)
texts = [
    f"{a} is {'more' if a > b else 'less'} than {b}, as anyone can see" for a in range(20) for b in range(20)
]
encoded = tokenizer(texts, padding=True, return_tensors="pt")
rows = [
    {name: column[n] for name, column in encoded.items()} | {"labels": torch.tensor(int("more" in text))}
    for n, text in enumerate(texts)
]
arguments = TrainingArguments(
    output_dir="outputs",
    max_steps=200,
    save_steps=40,
    save_total_limit=2,
    per_device_train_batch_size=16,
    logging_steps=1,
    report_to="tensorboard",
    disable_tqdm=True,
)
last = get_last_checkpoint("outputs") if os.path.isdir("outputs") else None
print("resuming from", last)
trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
trainer.train(resume_from_checkpoint=last)
trainer.save_model()
