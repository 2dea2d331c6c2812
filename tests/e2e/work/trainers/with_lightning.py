"""Trains a small network with Lightning, saving after each epoch. It knows nothing of meshpeer."""

from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 512)
        )

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.net(batch), batch.flip(1))
        self.log("loss", loss)
        print({"loss": loss.item()})
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
model, data = Model(), torch.utils.data.DataLoader(torch.randn(40 * 512, 512), batch_size=512)
last = max(Path("outputs").glob("*.ckpt"), key=lambda path: path.stat().st_mtime, default=None)
print("resuming from", last)
trainer = lightning.Trainer(
    max_epochs=5,
    default_root_dir="outputs",
    callbacks=[ModelCheckpoint("outputs", save_top_k=-1)],
    log_every_n_steps=1,
    enable_progress_bar=False,
)
trainer.fit(model, data, ckpt_path=last)
save_file(model.state_dict(), "outputs/model.safetensors")
