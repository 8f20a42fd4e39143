"""The engine for models with no latent path."""
