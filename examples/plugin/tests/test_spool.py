from campaign.testing import SchedulerContract


class TestSpool(SchedulerContract):
    scheduler = "spool"
