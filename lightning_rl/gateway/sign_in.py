"""The page that a browser gets in place of the dashboard, until it has shown the key."""

from html import escape

from aiohttp import web

from lightning_rl.system.keys import KEY_VARIABLE

PATH = "/api/sign-in"

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sign in · lightning-rl</title>
<style>
  :root {{ color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }}
  form {{ display: grid; gap: 12px; max-width: 340px; margin: 15vh auto; padding: 0 12px; }}
  h1, p {{ margin: 0; }} h1 {{ font-size: 21px; }} [role=alert] {{ color: light-dark(#b92d2d, #ff8d85); }}
  label {{ display: grid; }} input, button {{ min-width: 0; padding: 6px 10px; font: inherit; }}
</style>
<form method="post" action="{path}">
  <h1>Sign in to lightning-rl</h1>
  <p role="alert">{problem}</p>
  <p>{advice}</p>
  <label>Key <input name="key" type="password" autocomplete="current-password" required autofocus></label>
  <input name="next" type="hidden" value="{next}">
  <button>Sign in</button>
</form>
</html>
"""


def page(next_path: str, is_users_key: bool, was_wrong: bool) -> web.Response:
    advice = (
        f"Give the key that {KEY_VARIABLE} held when the command was started."
        if is_users_key
        else "Open the link that the command printed, or give the key at its end. Each start makes a new one."
    )
    text = _PAGE.format(path=PATH, problem="That key is wrong." * was_wrong, advice=advice, next=escape(next_path))
    return web.Response(text=text, status=401, headers=_HEADERS, content_type="text/html")
