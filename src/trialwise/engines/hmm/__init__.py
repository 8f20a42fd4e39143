"""The likelihood of models whose only latent path is a chain of hidden states."""
