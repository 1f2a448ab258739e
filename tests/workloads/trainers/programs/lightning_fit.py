"""Lightning at no more than 20 batches a second, with a validation that is many times faster."""

import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        time.sleep(0.05)
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.layer(batch).square().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


data = torch.utils.data.DataLoader(torch.randn(160, 4), batch_size=8)
bar = RichProgressBar() if "--rich" in sys.argv else TQDMProgressBar()
trainer = lightning.Trainer(max_epochs=3, callbacks=[bar], logger=False, enable_checkpointing=False)
trainer.fit(Model(), data, data)
