"""A tiny GPT-2 under Hugging Face's Trainer. It takes about 2 s, and evaluates on the way."""

import sys
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2))
model.register_forward_hook(lambda *_: time.sleep(0.04))
samples = [{"input_ids": row, "labels": row} for row in torch.randint(64, (256, 16))]
arguments = TrainingArguments(
    "out",
    max_steps=40,
    per_device_train_batch_size=4,
    logging_steps=10,
    eval_strategy="steps",
    eval_steps=20,
    save_strategy="no",
    report_to="none",
    include_num_input_tokens_seen="--tokens" in sys.argv,
    use_cpu=not torch.cuda.is_available(),
)
Trainer(model, arguments, train_dataset=samples, eval_dataset=samples[:16]).train()
