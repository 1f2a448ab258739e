"""Lightning on every device of every worker. Rank N has the data for weight N, which is N + 1."""

import os

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self, ranks):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(ranks))

    def training_step(self, batch):
        return (self.weights[self.global_rank] - (self.global_rank + 1)) ** 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


nodes, devices = int(os.environ["NNODES"]), int(os.environ["NPROC_PER_NODE"])
trainer = lightning.Trainer(num_nodes=nodes, devices=devices, max_epochs=1, logger=False, enable_checkpointing=False)
model = Line(trainer.world_size)
trainer.fit(model, torch.utils.data.DataLoader(range(50 * trainer.world_size)))
print(f"weights {model.weights.tolist()}")
