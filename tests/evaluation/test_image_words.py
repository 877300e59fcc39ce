from vgmt_jax.evaluation.image_words import compute_choice_accuracy


def test_choice_accuracy_requires_the_word_and_none_of_its_alternatives():
    references = ["Ein Koch, ein Kran."] * 2
    hypotheses = ["Ein Koch, ein Kranich.", "Koch Köchin"]
    choices = [("Koch", "Köchin"), ("Kran", "Kranich")]
    assert compute_choice_accuracy(hypotheses, references, choices) == 25
