"""Whole training steps of small programs, given the class that they take for Normal."""

from itertools import pairwise

import torch
from torch import nn
from torch.distributions import kl_divergence


def network(*widths):
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def vae(normal, prepare):
    """A batch of 128 images of 14 x 14 pixels, and 64 latent dimensions."""
    encoder, decoder, x = network(196, 128, 128), network(64, 128, 196), torch.rand(128, 196)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-6, foreach=True)

    @prepare
    def loss():
        mean, log_std = encoder(x).chunk(2, -1)
        posterior = normal(mean, log_std.exp())
        error = (decoder(posterior.rsample()) - x).square().sum()
        return error + kl_divergence(posterior, normal(0.0, 1.0)).sum()

    return lambda: descend(optimizer, loss())


def ppo(normal, prepare):
    """A rollout of 32 steps in 8 environments, then one update on it."""
    actor, log_std = network(17, 64, 64, 6), nn.Parameter(torch.zeros(6))
    optimizer = torch.optim.Adam([*actor.parameters(), log_std], 1e-6, foreach=True)
    states, advantages = torch.randn(32, 8, 17), torch.randn(32, 8)

    @prepare
    def act(state):
        policy = normal(actor(state), log_std.exp())
        action = policy.sample()
        return action, policy.log_prob(action).sum(-1)

    @prepare
    def loss(actions, before):
        ratio = (normal(actor(states), log_std.exp()).log_prob(actions).sum(-1) - before).exp()
        return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()

    def step():
        with torch.no_grad():
            rollout = [*map(torch.stack, zip(*map(act, states), strict=True))]
        descend(optimizer, loss(*rollout))

    return step


def sac(normal, prepare):
    """One action, then an update of the critic and of the actor on a batch of 256."""
    actor, critic = network(17, 64, 64, 12), network(23, 64, 64, 1)
    optimizers = [torch.optim.Adam(n.parameters(), 1e-6, foreach=True) for n in (critic, actor)]
    states, taken, rewards = torch.randn(256, 17), torch.randn(256, 23), torch.randn(256, 1)

    @prepare
    def value(states):
        mean, log_std = actor(states).chunk(2, -1)
        policy = normal(mean, log_std.exp())
        raw = policy.rsample()
        action = raw.tanh()
        log_prob = (policy.log_prob(raw) - (1 + 1e-6 - action.square()).log()).sum(-1, True)
        return critic(torch.cat([states, action], -1)) - 0.2 * log_prob

    def step():
        with torch.no_grad():
            value(states[:1])
            target = rewards + 0.99 * value(states)
        descend(optimizers[0], (critic(taken) - target).square().mean())
        descend(optimizers[1], -value(states).mean())

    return step
