"""Sets up real web applications, each in its own directory and filled with generated articles.

WordPress, MediaWiki, DokuWiki and cgit are Debian's packages. Gitea and Datasette are taken from
PATH, or installed on first use into separate environments.

Each ``set_up_*`` function stores the application's data in ``directory``, configures it for the URL
``origin``, and registers its processes with ``stack``.
"""

import hashlib
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import date, datetime, timedelta
from functools import partial
from getpass import getuser
from http.client import HTTPConnection
from itertools import batched
from pathlib import Path
from random import Random
from string import ascii_lowercase
from typing import NamedTuple

import orjson

from bench.harness.nginx import UnavailableError

_TOPIC_COUNT = 10
_ENVIRONMENTS_DIRECTORY = Path(sys.prefix, "applications")
_FILES_PER_COMMIT = 10


class Article(NamedTuple):
    """A generated article. ``related`` has the names of the articles that it links to."""

    name: str
    topic: str
    text: str
    related: list[str]


class Installation(NamedTuple):
    """A running web application."""

    # The nginx location blocks that serve the application.
    locations: str
    article_paths: list[str]
    # Returns a fingerprint of the site's content, which differs after any modification.
    read_content: Callable[[], bytes]


def generate_articles(count: int, seed: int) -> list[Article]:
    """Return ``count`` articles of five paragraphs of random words, determined by ``seed``."""
    rng = Random(seed)
    words = ["".join(rng.choices(ascii_lowercase, k=rng.randint(3, 9))) for _ in range(5000)]
    names = [f"{rng.choice(words)}{index}" for index in range(count)]

    def generate_text() -> str:
        return "\n\n".join(" ".join(rng.choices(words, k=70)) for _ in range(5))

    topics = rng.choices(words[:_TOPIC_COUNT], k=count)
    return [
        Article(name, topic, generate_text(), rng.sample(names, 3))
        for name, topic in zip(names, topics, strict=True)
    ]


def _find_required(*names: str) -> str:
    """Return the path of the first of ``names`` that is an installed program or an existing path.

    Raise ``UnavailableError`` if there is none.
    """
    for name in names:
        if program := shutil.which(name, path=os.defpath + ":/usr/sbin"):
            return program
        if Path(name).exists():
            return name
    raise UnavailableError(f"{names[0]} is not installed")


def _run_command(*command: str | Path, **options: object) -> bytes:
    """Run ``command`` and return its standard output. Raise ``RuntimeError`` if it fails."""
    result = subprocess.run(command, capture_output=True, **options)
    if result.returncode:
        raise RuntimeError(
            f"{command[0]} exited with status {result.returncode}:"
            f" {result.stdout[-500:]!r} {result.stderr[-1500:]!r}"
        )
    return result.stdout


def _start_server(
    stack: ExitStack, socket_path: Path, *command: str | Path, **options: object
) -> None:
    """Start ``command``, and wait until it creates ``socket_path``. ``stack`` stops it."""
    process = stack.enter_context(
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    )
    stack.callback(process.terminate)
    while not socket_path.exists():
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} exited with status {process.returncode} at startup")
        time.sleep(0.05)


def _start_php(stack: ExitStack, directory: Path, root: str | Path, prepend: str = "") -> str:
    """Start PHP-FPM, and return the nginx location blocks for the application in ``root``.

    ``prepend`` is PHP code that runs before every script.
    """
    socket_path = directory / "php.sock"
    program = _find_required("php-fpm", *sorted(map(str, Path("/usr/sbin").glob("php-fpm*"))))
    (directory / "prepend.php").write_text(f"<?php {prepend}")
    (directory / "fpm.conf").write_text(
        f"[global]\nerror_log = {directory}/php.log\n"
        f"[www]\nlisten = {socket_path}\nuser = {getuser()}\npm = static\npm.max_children = 4\n"
        f"php_value[auto_prepend_file] = {directory}/prepend.php\n"
        f"php_value[session.save_path] = {directory}\n"
    )
    _start_server(stack, socket_path, program, "-F", "-R", "-y", directory / "fpm.conf")
    return f"""
        location / {{ root {root}; try_files $uri /index.php$is_args$args; }}
        location ~ ^(?<script>.+?\\.php)(?<info>/.*)?$ {{
            include /etc/nginx/fastcgi_params; fastcgi_pass unix:{socket_path};
            fastcgi_param SCRIPT_FILENAME {root}$script; fastcgi_param SCRIPT_NAME $script;
            fastcgi_param PATH_INFO $info; fastcgi_param HTTP_HOST $http_host;
        }}"""


_FILL_WORDPRESS = """<?php
define('WP_INSTALLING', true);
function wp_mail() {}
require __DIR__ . '/site/wp-load.php';
require ABSPATH . 'wp-admin/includes/admin.php';
require ABSPATH . 'wp-admin/includes/upgrade.php';
wp_install('Articles', 'admin', 'admin@example.com', true, '', wp_generate_password());
$wp_rewrite->set_permalink_structure('/%year%/%monthnum%/%postname%/');
delete_option('rewrite_rules');
foreach (json_decode(file_get_contents('php://stdin')) as $n => [$name, $topic, $text, $tags]) {
    $post = wp_insert_post([
        'post_title' => $name, 'post_content' => $text, 'post_status' => 'publish',
        'post_author' => 1, 'post_date' => date('Y-m-d H:i:s', 1500000000 + 200000 * $n),
        'post_category' => [wp_create_category($topic)], 'tags_input' => array_slice($tags, 0, 1),
    ]);
    wp_insert_comment(['comment_post_ID' => $post, 'comment_content' => "On $name"]);
    echo parse_url(get_permalink($post), PHP_URL_PATH), "\n";
}
"""


def set_up_wordpress(
    stack: ExitStack, directory: Path, origin: str, posts: list[Article]
) -> Installation:
    """Start WordPress on a private MariaDB server, with one post and one comment per article."""
    root = directory / "site"
    socket_path = directory / "db.sock"
    shutil.copytree(_find_required("/usr/share/wordpress"), root, ignore_dangling_symlinks=True)
    data_options = ("--no-defaults", f"--datadir={directory}/db", f"--user={getuser()}")
    _run_command(_find_required("mariadb-install-db"), *data_options)
    server_options = (
        f"--socket={socket_path}",
        "--skip-networking",
        "--skip-grant-tables",
        "--innodb-flush-log-at-trx-commit=0",
    )
    _start_server(stack, socket_path, _find_required("mariadbd"), *data_options, *server_options)
    execute_sql = partial(
        _run_command, _find_required("mariadb"), "--no-defaults", f"--socket={socket_path}", "-e"
    )
    execute_sql("CREATE DATABASE wp")
    constants = {
        "DB_NAME": "wp",
        "DB_USER": "root",
        "DB_PASSWORD": "",
        "DB_HOST": f"localhost:{socket_path}",
        "WP_HOME": origin,
        "WP_SITEURL": origin,
        "WP_HTTP_BLOCK_EXTERNAL": 1,
        "DISABLE_WP_CRON": 1,
    }
    definitions = "".join(f"define({name!r}, {value!r});" for name, value in constants.items())
    (root / "wp-config.php").write_text(
        f"<?php {definitions} $table_prefix = 'wp_'; require ABSPATH . 'wp-settings.php';"
    )
    script = directory / "fill.php"
    script.write_text(_FILL_WORDPRESS)
    output = _run_command(_find_required("php"), script, input=orjson.dumps(posts, default=list))
    paths = [line for line in output.decode().splitlines() if line.startswith("/")]
    checksum_sql = "CHECKSUM TABLE wp.wp_posts, wp.wp_comments, wp.wp_users, wp.wp_terms"
    return Installation(
        _start_php(stack, directory, root), paths, partial(execute_sql, checksum_sql)
    )


def _build_wiki_pages(posts: list[Article], front_page: str, bullet: str) -> dict[str, str]:
    """Return the wiki text of each article, topic index and ``front_page``, by page name.

    ``bullet`` is the wiki's markup for a list item.
    """

    def format_links(names: list[str]) -> str:
        return "\n\n" + "".join(f"{bullet}[[{name}]]\n" for name in names)

    topics = sorted({post.topic for post in posts})
    pages = {
        topic: format_links([post.name for post in posts if post.topic == topic])
        for topic in topics
    }
    pages |= {post.name: post.text + format_links([*post.related, post.topic]) for post in posts}
    return pages | {front_page: format_links(topics)}


def set_up_mediawiki(
    stack: ExitStack, directory: Path, origin: str, posts: list[Article]
) -> Installation:
    """Start MediaWiki on SQLite, with one page per article and one per topic."""
    root = _find_required("/usr/share/mediawiki")
    settings = directory / "LocalSettings.php"
    run_php = partial(
        _run_command, _find_required("php"), env=os.environ | {"MW_CONFIG_FILE": str(settings)}
    )
    run_php(
        *(f"{root}/maintenance/install.php", "--dbtype=sqlite", f"--server={origin}"),
        *(f"--dbpath={directory}/db", f"--confpath={directory}", "--scriptpath=", "--skins=Vector"),
        *(f"--pass={os.urandom(12).hex()}", "Articles", "Admin"),
    )
    with settings.open("a") as file:
        file.write(f"$wgCacheDirectory = '{directory}/cache'; $wgJobRunRate = 0;")
        file.write("$wgUsePathInfo = true; $wgArticlePath = '/index.php/$1';")
    page_directory = directory / "pages"
    page_directory.mkdir()
    for name, text in _build_wiki_pages(posts, "Main Page", "* ").items():
        (page_directory / name).write_text(text)
    import_script = f"{root}/maintenance/importTextFiles.php"
    run_php(import_script, "--overwrite", "--rc", *page_directory.iterdir())
    revision_count_script = (
        "echo json_encode((new SQLite3($argv[1]))->querySingle('SELECT count(*) FROM revision'));"
    )
    return Installation(
        _start_php(stack, directory, root, f"define('MW_CONFIG_FILE', '{settings}');"),
        [f"/index.php/{post.name.capitalize()}" for post in posts],
        partial(run_php, "-r", revision_count_script, directory / "db/my_wiki.sqlite"),
    )


def _hash_directory(directory: Path) -> bytes:
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(bytes(path) + path.read_bytes() for path in files)).digest()


def set_up_dokuwiki(
    stack: ExitStack, directory: Path, origin: str, posts: list[Article]
) -> Installation:
    """Start DokuWiki, with one page per article and one per topic."""
    root = _find_required("/usr/share/dokuwiki")
    data_directory = directory / "data"
    for name in "pages attic cache index locks log media media_attic media_meta meta tmp".split():  # noqa: SIM905
        (data_directory / name).mkdir(parents=True)
    # Backdate the pages by a month, because DokuWiki serves noindex for five days after an edit.
    modified_time = time.time() - 30 * 86400
    for name, text in _build_wiki_pages(posts, "start", "  * ").items():
        path = data_directory / f"pages/{name}.txt"
        path.write_text(text)
        os.utime(path, (modified_time, modified_time))
    (directory / "local.php").write_text(
        f"<?php $conf['savedir'] = '{data_directory}'; $conf['updatecheck'] = 0;"
    )
    return Installation(
        _start_php(stack, directory, root, f"define('DOKU_CONF', '{directory}/');"),
        [f"/doku.php?id={post.name}" for post in posts],
        partial(_hash_directory, data_directory / "pages"),
    )


def _get_file_names(posts: list[Article]) -> list[str]:
    """Return the path of each article in a Git repository."""
    suffixes = (".md", ".py", ".js", ".txt", ".css")
    return [f"{post.topic}/{post.name}{suffixes[index % 5]}" for index, post in enumerate(posts)]


def set_up_cgit(
    stack: ExitStack, directory: Path, origin: str, posts: list[Article]
) -> Installation:
    """Start cgit on a repository that has one file per article.

    It is configured to allow crawlers, because by default every page has ``nofollow``.
    """
    program = _find_required("/usr/lib/cgit/cgit.cgi")
    repository = directory / "repo"
    socket_path = directory / "cgi.sock"
    identity = ("-c", "user.name=bench", "-c", "user.email=b@example.com")
    run_git = partial(_run_command, _find_required("git"), "-C", repository, *identity)
    repository.mkdir()
    run_git("init")
    names = _get_file_names(posts)
    # cgit shows each commit's age, which for a recent commit would change between recrawls.
    commit_date = "2020-01-01T00:00:00Z"
    environment = os.environ | {"GIT_AUTHOR_DATE": commit_date, "GIT_COMMITTER_DATE": commit_date}
    for number, (name, post) in enumerate(zip(names, posts, strict=True), 1):
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text(post.text)
        if number % _FILES_PER_COMMIT == 0 or number == len(posts):
            run_git("add", ".")
            run_git("commit", "-m", f"Add {post.name} and others", env=environment)
    # The repository index shows an age that is based on the branch file's modification time.
    for branch in repository.glob(".git/refs/heads/*"):
        os.utime(branch, (datetime.fromisoformat(commit_date).timestamp(),) * 2)
    (directory / "cgitrc").write_text(
        f"virtual-root=/\nrobots=index, follow\nrepo.url=repo\nrepo.path={repository}/.git\n"
    )
    _start_server(stack, socket_path, _find_required("fcgiwrap"), "-s", f"unix:{socket_path}")
    locations = f"""
        location ~ ^/(robots.txt|cgit.css|cgit.png|favicon.ico)$ {{ root /usr/share/cgit; }}
        location / {{
            include /etc/nginx/fastcgi_params; fastcgi_pass unix:{socket_path};
            fastcgi_param SCRIPT_FILENAME {program}; fastcgi_param PATH_INFO $uri;
            fastcgi_param CGIT_CONFIG {directory}/cgitrc; fastcgi_param HTTP_HOST $http_host;
        }}"""
    return Installation(
        locations, [f"/repo/tree/{name}" for name in names], partial(_hash_directory, repository)
    )


def _find_or_install(name: str, install: Callable[[Path], None]) -> str:
    """Return the path of the program ``name``. If it is missing, call ``install`` with a prefix."""
    prefix = _ENVIRONMENTS_DIRECTORY / name
    program = shutil.which(name) or str(prefix / "bin" / name)
    if not Path(program).exists():
        print(f"Installing {name} into {prefix}", file=sys.stderr)
        install(prefix)
    return program


def _install_gitea(prefix: Path) -> None:
    if not shutil.which("micromamba"):
        raise UnavailableError("neither gitea nor micromamba is installed")
    _run_command("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", "gitea")


def _install_datasette(prefix: Path) -> None:
    _run_command(sys.executable, "-m", "venv", prefix)
    _run_command(prefix / "bin/pip", "install", "datasette")


def _get_proxy_location(socket_path: Path) -> str:
    """Return the nginx location that proxies every request to the server at ``socket_path``."""
    return f"""
        location / {{ proxy_pass http://unix:{socket_path}; proxy_set_header Host $http_host; }}"""


# Gitea's defaults, except for paths and for the features that contact other hosts.
_GITEA_CONFIG = """
RUN_USER = {user}
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
WORK_PATH = {directory}
[server]
PROTOCOL = http+unix
HTTP_ADDR = {socket_path}
ROOT_URL = {origin}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
PATH = {directory}/gitea.db
SQLITE_JOURNAL_MODE = WAL
[repository]
ROOT = {directory}/repositories
DISABLE_MIGRATIONS = true
[security]
INSTALL_LOCK = true
[picture]
DISABLE_GRAVATAR = true
ENABLE_FEDERATED_AVATAR = false
[openid]
ENABLE_OPENID_SIGNIN = false
[mirror]
ENABLED = false
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""


def _post_to_gitea(socket_path: Path, token: str, path: str, **fields: object) -> dict:
    """POST ``fields`` to the API endpoint ``path``, and return the decoded response."""
    headers = {"Authorization": f"token {token}", "Content-Type": "application/json"}
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(socket_path))
        connection.request("POST", f"/api/v1{path}", orjson.dumps(fields), headers)
        response = connection.getresponse()
        body = response.read()
    if response.status != 201:
        raise RuntimeError(f"POST {path} returned status {response.status}: {body[:500]!r}")
    return orjson.loads(body)


def _encode_base64(text: str) -> str:
    return b64encode(text.encode()).decode()


def _fill_gitea(call_api: Callable[..., dict], posts: list[Article]) -> list[str]:
    """Create one repository through the API client ``call_api``, and return the articles' paths.

    A fifth of ``posts`` become wiki pages, two fifths issues and two fifths files.
    """
    wiki_count = len(posts) // 5
    repository = "/bench/articles"
    api = f"/repos{repository}"
    call_api("/user/repos", name="articles", auto_init=True, default_branch="main")
    paths = []

    for page in [
        Article("Home", "", "The articles are in the list of pages.", []),
        *posts[:wiki_count],
    ]:
        call_api(f"{api}/wiki/new", title=page.name, content_base64=_encode_base64(page.text))
    paths += (f"{repository}/wiki/{page.name}" for page in posts[:wiki_count])

    label_ids = {
        topic: call_api(f"{api}/labels", name=topic, color="#336699")["id"]
        for topic in sorted({article.topic for article in posts})
    }
    for index, issue in enumerate(posts[wiki_count : 3 * wiki_count]):
        created = call_api(
            f"{api}/issues",
            title=issue.name,
            body=issue.text,
            labels=[label_ids[issue.topic]],
            closed=index % 4 == 3,
        )
        paths.append(f"{repository}/issues/{created['number']}")

    sources = posts[3 * wiki_count :]
    files = [
        {"operation": "create", "path": name, "content": _encode_base64(source.text)}
        for name, source in zip(_get_file_names(sources), sources, strict=True)
    ]
    for batch in batched(files, _FILES_PER_COMMIT, strict=False):
        call_api(f"{api}/contents", files=batch, message=f"Add {batch[0]['path']} and others")
    return paths + [f"{repository}/src/branch/main/{file['path']}" for file in files]


def set_up_gitea(
    stack: ExitStack, directory: Path, origin: str, posts: list[Article]
) -> Installation:
    """Start Gitea with one public repository, which has a wiki, issues and files."""
    socket_path = directory / "gitea.sock"
    config = directory / "app.ini"
    config.write_text(
        _GITEA_CONFIG.format(
            user=getuser(), directory=directory, socket_path=socket_path, origin=origin
        )
    )
    gitea = (_find_or_install("gitea", _install_gitea), "--config", config)
    options = {"env": os.environ | {"GITEA_WORK_DIR": str(directory), "HOME": str(directory)}}
    user = (*gitea, "admin", "user")
    _run_command(*gitea, "migrate", **options)
    account = ("--username=bench", "--email=bench@example.com", "--must-change-password=false")
    _run_command(*user, "create", *account, "--random-password", **options)
    token_options = ("--username=bench", "--scopes=all", "--raw")
    token = (
        _run_command(*user, "generate-access-token", *token_options, **options).decode().split()[-1]
    )
    _start_server(stack, socket_path, *gitea, "web", **options)
    paths = _fill_gitea(partial(_post_to_gitea, socket_path, token), posts)

    def read_content() -> bytes:
        tables = ("user", "repository", "issue", "comment", "label", "star", "watch", "branch")
        with closing(sqlite3.connect(directory / "gitea.db")) as database:
            counts = [
                database.execute(f"SELECT count(*) FROM {table}").fetchone() for table in tables
            ]
            issues = database.execute("SELECT name, content, is_closed FROM issue").fetchall()
        references = sorted(directory.glob("repositories/bench/*/refs/heads/*"))
        return orjson.dumps([counts, issues, [path.read_text() for path in references]])

    return Installation(_get_proxy_location(socket_path), paths, read_content)


_DATASETTE_SCHEMA = """
CREATE TABLE topics (id INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE articles (
    id INTEGER PRIMARY KEY, name TEXT, topic INTEGER REFERENCES topics (id), published TEXT,
    text TEXT
);
"""


def set_up_datasette(
    stack: ExitStack, directory: Path, origin: str, posts: list[Article]
) -> Installation:
    """Start Datasette with a table of articles, each of which has a page of its own."""
    socket_path = directory / "datasette.sock"
    path = directory / "library.db"
    topics = sorted({post.topic for post in posts})
    rows = [
        (row_id, name, topics.index(topic), str(date(2020, 1, 1) + timedelta(row_id)), text)
        for row_id, (name, topic, text, _) in enumerate(posts, 1)
    ]
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(_DATASETTE_SCHEMA)
        database.executemany("INSERT INTO topics VALUES (?, ?)", enumerate(topics))
        database.executemany("INSERT INTO articles VALUES (?, ?, ?, ?, ?)", rows)
    _start_server(
        stack,
        socket_path,
        _find_or_install("datasette", _install_datasette),
        path,
        "--uds",
        socket_path,
    )
    paths = [f"/library/articles/{row[0]}" for row in rows]
    return Installation(_get_proxy_location(socket_path), paths, path.read_bytes)


INSTALLERS = {
    "WordPress": set_up_wordpress,
    "MediaWiki": set_up_mediawiki,
    "DokuWiki": set_up_dokuwiki,
    "cgit": set_up_cgit,
    "Gitea": set_up_gitea,
    "Datasette": set_up_datasette,
}
