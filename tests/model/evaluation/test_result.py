import pytest


@pytest.mark.parametrize(("recipe", "expected_name"), [("default", "rwmn"), ("paper", "rwmn (paper recipe)")])
def test_result_names_its_recipe_and_split(synthetic_movieqa, cli, recipe, expected_name):
    flags = ["--model", "rwmn", "--task", "plot", "--recipe", recipe, "--epochs", 0, "--restarts", 1]
    result = cli("train", "--cache", synthetic_movieqa / "features", *flags, "--out", "run", "--json")
    assert result["recipe"] == recipe
    assert result["split"] == "val"
    expected_headline = f"{expected_name}, plot: accuracy {result['accuracy']:.1f}% on the validation split"
    assert expected_headline in cli("evaluate", "run")
