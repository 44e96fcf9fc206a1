"""What the frameworks' layouts find in a folder of which nothing is committed."""

from campaign.checkpoints import layouts


def scan(folder, layout=layouts.AUTO):
    return layouts.scan(folder, layout, {}).others
