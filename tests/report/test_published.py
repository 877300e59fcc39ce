from vgmt_jax.report.published import get_published_scores


def test_get_published_scores_requires_complete_test_set_and_same_direction():
    scores = get_published_scores("test_2017_flickr", 1000, ("en", "fr"))
    assert ("ImagiT (Long et al. 2021)", "bleu_tokenized", 52.4) in scores
    assert get_published_scores("test_2016_flickr", 243, ("en", "de")) == []
    assert get_published_scores("test_2016_flickr", 1000, ("de", "en")) == []
