"""The watchdog does not count the time for which a rank says that it waits for storage."""

from campaign.base.diagnosis import IDLE_WATCHDOG
from campaign.spec.stage import WatchdogSettings
from campaign.supervisor import watch
from tests.support.waiting import wait_for

WAIT = """
from campaign.node.trainer.link import report
for _ in range(30):
    report({"kind": "storage-wait"})
    time.sleep(0.1)
print("storage is back")
open("back", "w").close()
time.sleep(600)
"""


def test_a_wait_for_storage_is_no_hang_and_a_hang_after_it_is_found(rig, monkeypatch):
    def each_turn(progress):
        wait_for(lambda: progress.trainer.storage_wait_at > 0, "the first report")
        if (rig.folder / "back").exists():
            monkeypatch.setattr(watch, "STORAGE_WAIT_SECONDS", 1)

    rig.hooks.each_turn = each_turn
    monkeypatch.setattr(watch, "MEASURE_SECONDS", 0.5)
    rig.write(train=WAIT)
    assert rig.run("python train.py", watchdog=WatchdogSettings(startup=1.5)).exit_code == IDLE_WATCHDOG
    assert "storage is back" in rig.output
