"""Transition models: how a latent path moves from trial to trial."""
