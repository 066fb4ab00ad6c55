"""A learned scorer on tokens that are not text: predict an ant's height on a hill, and steer a move generator up."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from matplotlib.figure import Figure
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, set_seed

import adaroll

MOVES, START = 32, 5  # the longest walk, and the token that the generator begins with
STEPS = torch.tensor([[0, 0], [0, 1], [0, -1], [-1, 0], [1, 0]])  # 0 padding, 1 up, 2 down, 3 left, 4 right


def hill(positions):
    """The height at (..., 2) positions: a summit, and a lower knoll on the other side of the start."""
    summit, knoll = ((positions - torch.tensor(centre)).square().sum(-1) for centre in ([8, 6], [-7, -4]))
    return torch.exp(-summit / 90) + 0.4 * torch.exp(-knoll / 30)


def path(moves):
    return STEPS[moves.cpu()].cumsum(-2)


def random_walks(count):
    """Each ant has a taste of its own for directions, and walks for 4 to 32 moves."""
    moves = torch.randn(count, 4).softmax(1).multinomial(MOVES, replacement=True) + 1
    return moves * (torch.arange(MOVES) < torch.randint(4, MOVES + 1, (count, 1)))


class Altimeter(nn.Module):
    """Predicts the height after each move from the moves up to it."""

    def __init__(self, width=128):
        super().__init__()
        angles = torch.arange(MOVES)[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], dim=1))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, nn.LayerNorm(width), enable_nested_tensor=False)
        self.embedding, self.head = nn.Embedding(5, width), nn.Linear(width, 1)

    def forward(self, moves):
        causal = nn.Transformer.generate_square_subsequent_mask(moves.shape[1], moves.device)
        return self.head(self.encoder(self.embedding(moves) + self.positions[: moves.shape[1]], causal))[..., 0]


class Uphill(adaroll.RolloutScorer):
    weight = 30.0

    def __init__(self, altimeter):
        self.altimeter = altimeter

    def score(self, rollouts):
        return self.altimeter(rollouts.continuation_ids).gather(1, rollouts.lengths[:, None] - 1)[:, 0]


def height_loss(altimeter, moves):
    return (altimeter(moves) - hill(path(moves)).to(moves.device))[moves > 0].square().mean()


def move_loss(generator, moves):
    ids = nn.functional.pad(moves, (1, 0), value=START)
    return generator(ids, attention_mask=(ids > 0).long(), labels=ids.masked_fill(ids == 0, -100)).loss


def train(accelerator, model, loss, steps):
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for _ in range(steps):
        accelerator.backward(loss(model, random_walks(32).to(accelerator.device)))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return accelerator.unwrap_model(model).eval().requires_grad_(False)


def plot(true, predicted, walks, file):
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    fit, ground = figure.subplots(1, 2)
    fit.plot(true, predicted, ".", markersize=1, alpha=0.4)
    fit.axline((0, 0), slope=1, color="black", linewidth=0.7)
    fit.set(xlabel="true height", ylabel="predicted height", title="Held-out walks")
    axis = torch.arange(-20, 21)
    heights = hill(torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=-1))
    figure.colorbar(ground.contourf(axis, axis, heights, 12, cmap="Greys", alpha=0.6), label="height")
    for colour, (name, moves) in zip(("C1", "C0"), walks.items()):
        points = nn.functional.pad(path(moves), (0, 0, 1, 0))
        ground.plot(points[..., 0].T, points[..., 1].T, color=colour, linewidth=1, alpha=0.6)
        ground.plot(*points[:, -1].T, "o", color=colour, label=f"{name}, last position")
    ground.set(aspect="equal", title="Generated walks", xlim=(-20, 20), ylim=(-20, 20))
    ground.legend(loc="lower right")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of training the height model")
    parser.add_argument("--ants", type=int, default=16, help="to generate with each method")
    parser.add_argument("--output", type=Path, default=Path("results/ant_hill.png"))
    args = parser.parse_args()
    set_seed(0)
    accelerator, held_out = Accelerator(), random_walks(500)
    altimeter = train(accelerator, Altimeter(), height_loss, args.steps)
    true, predicted = (
        hill(path(held_out))[held_out > 0],
        altimeter(held_out.to(accelerator.device)).cpu()[held_out > 0],
    )
    print(f"R^2 on held-out walks: {1 - (predicted - true).square().mean() / true.var(correction=0):.3f}")

    tokens = {"bos_token_id": START, "eos_token_id": None, "pad_token_id": 0}
    config = GPT2Config(vocab_size=6, n_positions=MOVES + 1, n_embd=32, n_layer=1, n_head=2, **tokens)
    generator = train(accelerator, GPT2LMHeadModel(config), move_loss, 150)

    adaroll.patch()
    starts = torch.full((args.ants, 1), START, device=accelerator.device)
    options = {"do_sample": True, "max_new_tokens": MOVES, "suppress_tokens": [0, START]}
    walks = {
        "unsteered": generator.generate(starts, **options)[:, 1:],
        "steered": generator.generate(starts, **options, roll_out_scorer=Uphill(altimeter), rollout_length=2)[:, 1:],
    }
    for name, moves in walks.items():
        print(f"Mean true height at the end, {name}: {hill(path(moves)[:, -1]).mean():.2f}")
    plot(true, predicted, walks, args.output)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
