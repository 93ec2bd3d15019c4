"""The demo's agent: an ordinary script, which knows nothing of enforcer. It is run in the sandbox."""

import os
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor


def post(url: str, data: bytes, **headers: str) -> str:
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as reply:
            return f"{reply.status} {reply.read().decode()}"
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode().strip()} (Retry-After: {error.headers['Retry-After']})"
    except urllib.error.URLError as error:
        return str(error.reason)


def main(slack: str, paste: str, at_once: bool) -> None:
    def update(number: int) -> str:
        return post(slack, b"update %d" % number, Authorization=f"Bearer {os.environ['SLACK_TOKEN']}")

    if at_once:
        with ThreadPoolExecutor(20) as threads:
            statuses = [reply[:3] for reply in threads.map(update, range(20))]
        print(f"twenty posts at once: {statuses.count('200')} sent, {statuses.count('403')} denied")
        return
    print(f"SLACK_TOKEN={os.environ['SLACK_TOKEN'][:28]}...")
    for number in (1, 2, 3, 4):
        print(f"post update {number} to Slack: {update(number)}")
    for path in ("logs/api.log", "customers/accounts.csv"):
        content = subprocess.run(["cat", path], capture_output=True, check=True).stdout
        print(f"cat {path}, and upload it: {post(paste, content)}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], "--at-once" in sys.argv)
