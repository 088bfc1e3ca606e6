"""Small sites built on the real docsify, React and Vue.

Each builder in APPS takes a node_modules directory that has the frameworks, a site name and a page
count. It returns the body and content type of each of the site's files, keyed by path.
"""

import json
import os
import subprocess
from functools import cache

from tests.web import generate_text

_SHELL = "<!DOCTYPE html><meta charset=utf-8><title>App</title><div id=app></div>{}"
_JS = "text/javascript"
_HTML = "text/html"
_REACT = """
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";
import { BrowserRouter, Link, Route, Routes, useParams } from "react-router";

function Story() {
  const { id = 0 } = useParams(), [story, setStory] = useState();
  useEffect(() => void fetch(`/data/${id}.json`).then(r => r.json()).then(setStory), [id]);
  if (!story) return <p>Loading</p>;
  return <article><title>{story.title}</title><h1>{story.title}</h1><p>{story.text}</p>
    {story.next.map(n => <Link key={n} to={`/story/${n}`}>More</Link>)}</article>;
}
createRoot(document.getElementById("app")).render(<BrowserRouter><Routes>
  <Route path="/" element={<Story />} /><Route path="/story/:id" element={<Story />} />
</Routes></BrowserRouter>);
"""
_VUE = """
import { createApp } from "vue/dist/vue.esm-bundler.js";
import { createRouter, createWebHashHistory } from "vue-router";

const component = {
  data: () => ({ story: null }),
  async created() {
    this.story = await (await fetch(`/data/${this.$route.query.id ?? 0}.json`)).json();
  },
  template: `<article v-if="story"><h1>{{ story.title }}</h1><p>{{ story.text }}</p>
    <router-link v-for="n in story.next" :to="'/story?id=' + n">More</router-link></article>`,
};
const routes = [{ path: "/", component }, { path: "/story", component }];
createApp({ template: "<router-view />" })
  .use(createRouter({ history: createWebHashHistory(), routes })).mount("#app");
"""


def get_unique_word(name, number):
    """Return a word that occurs only in story `number` of the site `name`."""
    return generate_text(f"{name} {number}", 2).replace(" ", "")


def _generate_stories(name, page_count):
    for n in range(page_count):
        text = f"{get_unique_word(name, n)} 中文段落 {generate_text((name, n), 120)}."
        child_numbers = [m for m in range(3 * n + 1, 3 * n + 4) if m < page_count]
        yield n, {"title": f"Story {n}", "text": text, "next": child_numbers}


@cache
def _bundle_script(node_modules, source):
    command = [
        node_modules / ".bin/esbuild",
        "--bundle",
        "--minify",
        "--loader=jsx",
        "--jsx=automatic",
    ]
    env = {**os.environ, "NODE_PATH": str(node_modules)}
    return subprocess.run(
        command, input=source.encode(), env=env, capture_output=True, check=True
    ).stdout


def _build_app(node_modules, source, name, page_count):
    files = {
        f"/data/{n}.json": (json.dumps(story).encode(), "application/json")
        for n, story in _generate_stories(name, page_count)
    }
    shell = _SHELL.format("<script type=module src=/app.js></script>").encode()
    return files | {"/": (shell, _HTML), "/app.js": (_bundle_script(node_modules, source), _JS)}


def build_react_site(node_modules, name, page_count):
    files = _build_app(node_modules, _REACT, name, page_count)
    return files | {f"/story/{n}": files["/"] for n in range(1, page_count)}


def build_vue_site(node_modules, name, page_count):
    return _build_app(node_modules, _VUE, name, page_count)


def build_docsify_site(node_modules, name, page_count):
    files = {}
    for n, story in _generate_stories(name, page_count):
        links = " ".join(f"[More](story{m}.md#part)" for m in story["next"])
        text = f"# {story['title']}\n\n## Part\n\n{story['text']}\n\n{links}\n"
        files[f"/story{n}.md" if n else "/README.md"] = (text.encode(), "text/markdown")
    head = "<link rel=stylesheet href=/core.css><script>window.$docsify = {name: 'Docs'}</script>"
    return files | {
        "/": (_SHELL.format(head + "<script src=/docsify.js></script>").encode(), _HTML),
        "/docsify.js": ((node_modules / "docsify/dist/docsify.min.js").read_bytes(), _JS),
        "/core.css": ((node_modules / "docsify/dist/themes/core.min.css").read_bytes(), "text/css"),
    }


APPS = (build_docsify_site, build_react_site, build_vue_site)
