"""Post a message in the format of Slack's incoming webhooks."""

import html
import http.client
import json
import urllib.error
import urllib.request

from tapgate.core.errors import ConfigError, TapgateError
from tapgate.project.config.environment import Environment
from tapgate.project.source import Source

_TIMEOUT_SECONDS = 5


def notify(source: Source, text: str) -> None:
    """Post a message. Raise `TapgateError` in words that hold no part of the URL."""
    where = source.where("notify")
    url = Environment(source.folder).fill(source.options.notify, where).strip()
    if not url.lower().startswith(("https://", "http://")):
        raise ConfigError(f"{where}: is not a URL. Give the webhook's address, which starts with https://.")
    # Slack reads mentions and links between < and > even when `mrkdwn` is off.
    message = {"text": html.escape(text, quote=False), "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
    try:
        request = urllib.request.Request(url, json.dumps(message).encode(), {"Content-Type": "application/json"})
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        raise TapgateError(f"{where}: the webhook answered with status {error.code}. Check its URL.") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = type(getattr(error, "reason", error)).__name__  # its message may quote the URL
        raise TapgateError(f"{where}: the webhook cannot be reached ({cause}). Check its URL.") from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and so report success for a message that it dropped."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None
