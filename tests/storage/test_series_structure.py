import trialwise as tw
from trialwise.models.binding import bind_model
from trialwise.storage.series_structure import describe_series_structure


def describe(model):
    table = tw.simulate("observer-dynamic", trials=30, seed=0).assign(side=["a", "b"] * 15)
    return describe_series_structure(bind_model(model, tw.read(table[["rt", "correct", "stimulus", "side"]])))


def test_components_belong_to_the_parameter_that_reads_them():
    model = tw.Model(tw.Diffusion(), drift=tw.By("side", tw.RandomWalk()), threshold=tw.By("side"))
    assert describe(model)["component_series"] == {
        "drift": ["drift[a]", "drift[b]"],
        "threshold": ["threshold[a]", "threshold[b]"],
        "nondecision": [],
    }


def test_learner_outputs_are_listed_under_the_learners_name():
    model = tw.Model(tw.TimedDecision(), prediction=tw.DynamicObserver(name="a.b"))
    (name, outputs), *others = describe(model)["learner_series"].items()
    assert (name, outputs["association"], others) == ("a.b", "a.b.association", [])
