from vgmt_jax.report.training_loss import read_training_loss
from vgmt_jax.training.summary_writer import open_summary_writer


def test_read_training_loss_merges_resumed_runs_and_ignores_partial_record(tmp_path):
    for losses in ({1: 4.0, 2: 3.0, 3: 9.0}, {3: 2.0, 4: 1.0, 5: 0.5}):
        with open_summary_writer(tmp_path) as writer:
            for step, loss in losses.items():
                writer.write_scalars(step, {"train/translation_loss": loss, "train/accuracy": 7.0})
    newest = max(tmp_path.iterdir())
    newest.write_bytes(newest.read_bytes()[:-7])
    assert read_training_loss(tmp_path) == {1: 4, 2: 3, 3: 2, 4: 1}
    assert read_training_loss(tmp_path / "missing") == {}
