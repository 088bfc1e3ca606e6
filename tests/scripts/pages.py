"""Builders of scripted pages, for the rendering tests."""

from tests.web import Response


def make_shell(code):
    """Return an empty page that runs the module `code`, which can refer to the element `app`."""
    return f"<!DOCTYPE html><div id=app></div><script type=module>{code}</script>"


def make_fetching_shell(url):
    """Return an empty page whose script fills it with the HTML at `url`."""
    return make_shell(f"app.innerHTML = await (await fetch('{url}')).text()")


def make_script_response(code):
    return Response(code, content_type="text/javascript")


def read_rendered_bodies(project):
    """Return the HTML of each stored page from `<body` to the first script, keyed by URL."""
    return {
        url: document.html.partition("<body")[2].partition("<script")[0]
        for url, document in project.read_pages().items()
    }
