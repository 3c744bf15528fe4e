"""Trains a small diffusion transformer with MeanFlow, and a critic with an R1 penalty, on images of one bar.

MeanFlow's target needs a forward-mode derivative of the model, and R1 a second backward pass.

python examples/meanflow.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import unattn

SIDE, PATCH, WIDTH, HEADS, BATCH = 8, 2, 32, 2, 32
TOKENS, PIXELS = (SIDE // PATCH) ** 2, PATCH**2
R1_WEIGHT = 0.5


class Block(nn.Module):
    """A DiT block: the condition scales and shifts what each half reads."""

    def __init__(self):
        super().__init__()
        self.modulation = nn.Linear(WIDTH, 4 * WIDTH)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x, condition):
        scale, shift, mlp_scale, mlp_shift = self.modulation(condition)[:, None].chunk(4, -1)
        qkv = self.qkv(F.layer_norm(x, [WIDTH]) * (1 + scale) + shift).unflatten(-1, (3, HEADS, -1))
        x = x + self.project(unattn.attention(*qkv.unbind(2)).flatten(2))
        return x + self.mlp(F.layer_norm(x, [WIDTH]) * (1 + mlp_scale) + mlp_shift)


class DiT(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embed, self.positions = nn.Linear(PIXELS, WIDTH), nn.Parameter(torch.randn(TOKENS, WIDTH) / 2)
        self.times = nn.Sequential(nn.Linear(2, WIDTH), nn.SiLU())
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, outputs)

    def forward(self, patches, start, end):
        x, condition = self.embed(patches) + self.positions, self.times(torch.stack([end, end - start], -1))
        for block in self.blocks:
            x = block(x, condition)
        return self.head(x)


def draw_images(device):
    """[batch, tokens, pixels]: one bright row on a dark ground."""
    rows = F.one_hot(torch.randint(SIDE, (BATCH,), device=device), SIDE) * 2.0 - 1
    images = rows[:, None, :, None].expand(-1, 1, -1, SIDE)
    return F.unfold(images, PATCH, stride=PATCH).mT


def meanflow_loss(model, images):
    """The model learns the mean velocity between two times, where time 0 is the image and 1 is noise."""
    start, end = torch.rand(2, BATCH, device=images.device).sort(0).values
    velocity = torch.randn_like(images) - images
    noisy = images + end[:, None, None] * velocity
    mean, change = torch.func.jvp(model, (noisy, start, end), (velocity, torch.zeros_like(start), torch.ones_like(end)))
    return F.mse_loss(mean, (velocity - (end - start)[:, None, None] * change).detach())


def critic_losses(critic, real, fake):
    """The logistic loss, and the R1 penalty: the squared gradient of the critic's score at real images."""
    zeros, real = real.new_zeros(BATCH), real.detach().requires_grad_()
    real_scores, fake_scores = (critic(x, zeros, zeros).mean((1, 2)) for x in (real, fake))
    (gradient,) = torch.autograd.grad(real_scores.sum(), real, create_graph=True)
    return (F.softplus(-real_scores) + F.softplus(fake_scores)).mean(), gradient.square().sum((1, 2)).mean()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args(arguments).steps
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, critic = DiT(PIXELS).to(device), DiT(1).to(device)
    optimiser = torch.optim.Adam([*model.parameters(), *critic.parameters()], lr=3e-3)
    for step in range(steps):
        images = draw_images(device)
        with torch.no_grad():  # one step from noise to an image
            noise = torch.randn_like(images)
            samples = noise - model(noise, images.new_zeros(BATCH), images.new_ones(BATCH))
        flow, (logistic, penalty) = meanflow_loss(model, images), critic_losses(critic, images, samples)
        optimiser.zero_grad()
        (flow + logistic + R1_WEIGHT * penalty).backward()
        optimiser.step()
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step}: MeanFlow {flow.item():.3f}, critic {logistic.item():.3f}, R1 {penalty.item():.4f}")


if __name__ == "__main__":
    main()
