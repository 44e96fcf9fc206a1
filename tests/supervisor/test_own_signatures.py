"""A stage's own signatures hold for a rank's stderr as they do for the log."""

from campaign.spec.stage import Signature

ABORTS = """
if os.environ["RANK"] == "0":
    print("cache: Timed out waiting 50ms for a slot", file=sys.stderr)
    os.abort()
time.sleep(600)
"""


def test_a_rank_whose_timeout_is_silenced_is_not_taken_for_a_victim(rig):
    rig.write(train=ABORTS)
    outcome = rig.run(
        ("python", "train.py"), nodes=2, signatures=[Signature(pattern="^cache: ", scope="none")]
    )
    assert outcome.diagnosis.blame == ("n1",)
