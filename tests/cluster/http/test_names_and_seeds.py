"""--served-model-name and --seed, on the scripted front."""


def complete(scripted, **body):
    scripted.script = [5]
    return scripted.http.post("/v1/completions", json={"prompt": [1]} | body)


def test_each_name_is_served_and_the_first_is_reported(start_scripted):
    scripted = start_scripted(served_model_name=("a", "bb", "a"), skip_tokenizer_init=True)
    assert [card["id"] for card in scripted.http.get("/v1/models").json()["data"]] == ["a", "bb"]
    assert [complete(scripted, model=name).json()["model"] for name in ("a", "bb")] == ["a", "a"]
    assert complete(scripted, model="b").status_code == 404


def test_a_seed_repeats_the_drawn_seeds_and_leaves_given_ones(start_scripted):
    def seeds(seed):
        scripted = start_scripted(seed=seed, skip_tokenizer_init=True)
        for body in ({}, {"seed": 7}, {"prompt": [[1], [1]]}):
            complete(scripted, **body)
        return [request.sampling.seed for request in scripted.requests]

    first, again, other, *unseeded = map(seeds, (0, 0, 1, None, None))
    assert first == again and len(set(first)) == 4
    assert set(first) & set(other) == set(unseeded[0]) & set(unseeded[1]) == {7}
