"""Leaky competing accumulators (Usher and McClelland, 2001). They have no density, so a network fits them."""

import numpy as np

import trialwise as tw


class LeakyAccumulators(tw.ChoiceModel):
    def parameters(self, trials, time_scale):
        return {
            "advantage": tw.Parameter(tw.Normal(1.5, 1), bounds=(0, 4)),  # of the correct response's input
            "threshold": tw.Parameter(tw.Normal(1.2, 0.4), bounds=(0.4, 2)),
            "leak": tw.Parameter(tw.Uniform(0, 2), bounds=(0, 2)),  # per second, and equal to the inhibition
            "nondecision": tw.Parameter(tw.Normal(0.3, 0.1), bounds=(0.05, 1)),
        }

    def sample(self, data, parameters, rng, time_step=0.005):
        advantage, threshold, leak = (parameters[name] for name in ("advantage", "threshold", "leak"))
        inputs, time = 3 + 0.5 * np.stack([-advantage, advantage]), time_step * rng.random(leak.shape)
        activity = np.zeros(inputs.shape)
        while (is_undecided := activity.max(axis=0) < threshold).any():
            current = activity[:, is_undecided]
            mean_step = (inputs[:, is_undecided] - leak[is_undecided] * current.sum(axis=0)) * time_step
            activity[:, is_undecided] = np.maximum(current + rng.normal(mean_step, time_step**0.5), 0)
            time[is_undecided] += time_step
        return {"rt": time + parameters["nondecision"], "response": activity[1] > activity[0]}


leaky = tw.Model(LeakyAccumulators("accuracy"), threshold=tw.RandomWalk(sigma=tw.HalfNormal(0.03)))
