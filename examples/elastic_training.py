"""Trains a small character-level transformer with DDP, and goes on when ranks die.

    ccl run -n 3 --restart 10 -- python examples/elastic_training.py

Kill any rank by the process id that it prints. The text is Python's own reference manual.
"""

import argparse
import hashlib
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import ccl
from ccl.torch import ElasticJob

TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
CONTEXT, WIDTH, BATCH = 32, 64, 24


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters = nn.Embedding(128, WIDTH)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.next_letter = nn.Linear(WIDTH, 128)

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        states = self.layers(self.letters(text[:, :-1]) + self.places, mask, is_causal=True)
        return nn.functional.cross_entropy(self.next_letter(states).mT, text[:, 1:])


def batch(step: int) -> Tensor:
    """This rank's share of a batch that depends on the step alone, however many ranks there are."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1), generator=generator)
    return TEXT[starts[dist.get_rank() :: dist.get_world_size()] + torch.arange(CONTEXT + 1)]


def checksum(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    return hashlib.sha256(weights.numpy()).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--cuda", action="store_true")
    args = parser.parse_args()
    device = f"cuda:{(ccl.local_rank() or 0) % torch.cuda.device_count()}" if args.cuda else "cpu"
    torch.set_num_threads(1)

    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    job = ElasticJob(model, optimizer)

    def train() -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        print(f"process {os.getpid()} is rank {rank} of {size} from step {job.step}", flush=True)
        ddp = DistributedDataParallel(model)
        while job.step < args.steps:
            optimizer.zero_grad()
            loss = ddp(batch(job.step).to(device))
            loss.backward()
            with job.commit():
                optimizer.step()
            if rank == 0 and job.step % 100 == 0:
                print(f"step {job.step}: loss {loss.item():.3f}", flush=True)

    job.run(train)
    print(f"process {os.getpid()} ends with weights {checksum(model)}", flush=True)


if __name__ == "__main__":
    main()
