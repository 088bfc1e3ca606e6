"""Parsing of seed arguments and seed files."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.errors import InvalidInputError
from searchengine.urls.normalization import get_origin
from searchengine.urls.seeds import parse_seed_argument, read_seed_file

EXPECTED_SEEDS = ["http://sina.com.cn/", "http://qq.com/"]


def read_seeds(tmp_path, content):
    path = tmp_path / "seeds.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_seed_file(path))


@pytest.mark.parametrize(
    "content",
    [
        "http://sina.com.cn/\nhttp://qq.com/\n",
        "\ufeff# portals\r\n\r\n Sina.com.cn \r\nqq.com # games, too\r\n",
        "sina.com.cn\rqq.com",
        "sina.com.cn\r\nqq.com".encode("utf-16"),
        "# 门户\nsina.com.cn\nqq.com".encode("gbk"),
        "1,sina.com.cn\n2,qq.com",
        "rank,domain\n1,sina.com.cn\n2,qq.com\n,\n",
        '"Rank";"Domain";"Score"\n"1";"sina.com.cn";"9.5"\n"2";"qq.com";"9.1"',
        "sep=;\n排名;域名\n1;sina.com.cn\n2;qq.com",
        "GlobalRank,TldRank,Domain,TLD,IDN_Domain\n1,1,sina.com.cn,cn,x.cn\n2,1,qq.com,com,y.cn",
        "origin,rank\nhttp://sina.com.cn,1000\nhttp://qq.com,1000",
        "url,rank\nhttp://sina.com.cn/,1\nhttp://qq.com/,2",
        "1\tsina.com.cn\n2\tqq.com",
        "rank,domain\n#N/A,sina.com.cn\n#DIV/0!,qq.com",
        "1 sina.com.cn\n2 qq.com",
        "sina.com.cn, qq.com",
        "sina.com.cn、qq.com",
        *(
            f"http://sina.com.cn/{delimiter}Sina\nhttp://qq.com{delimiter}腾讯 网"
            for delimiter in ",; \t，|"
        ),
        "sina.com.cn Sina News\nqq.com,QQ",
        "新浪，http://sina.com.cn/\n腾讯，qq.com",
        "Sina News http://sina.com.cn/\nVue.js,http://qq.com/",
        "Site name,URL\nVue.js,sina.com.cn\nBooking.com,http://qq.com/",
        "名称,链接\n新浪,sina.com.cn\n腾讯,qq.com",
        "Link\nsina.com.cn\nqq.com",
        "Sites to crawl, March\n\nName,Link\nSina,sina.com.cn\nQQ,qq.com",
        "门户列表\r\n名称,网址\r\n新浪,http://sina.com.cn/\r\n腾讯,qq.com".encode("gbk"),
        ",rank,domain\n,1,sina.com.cn\n,2,qq.com",
    ],
)
def test_seed_file_is_parsed_in_common_layouts_and_encodings(tmp_path, content):
    assert read_seeds(tmp_path, content) == EXPECTED_SEEDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("qq.com\nnot a host", "line 2: 'not a host' is not a URL or a host name"),
        ("ftp://user:hush@qq.com/", "line 1: 'ftp://qq.com/' is not an http or https URL"),
        ("qq.com\n\nhttp://[x", "line 3: 'http://[x' is not a valid URL"),
        ("例子.cn".encode("gbk"), "line 1: this is not UTF-8"),
        ("qq.com".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("1,qq.com\n2,", "line 2: the URL or host name is missing"),
        ("# nothing\n", "contains no seeds"),
        ("x" * 100_000, "line 1: longer than"),
    ],
)
def test_invalid_file_error_names_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(InvalidInputError) as error_info:
        read_seeds(tmp_path, content)
    assert message in str(error_info.value)


@pytest.mark.parametrize(
    ("text", "seeds"),
    [
        ("sina.com.cn,qq.com", EXPECTED_SEEDS),
        ("http://sina.com.cn/, qq.com,", EXPECTED_SEEDS),
        ("sina.com.cn，http://qq.com", EXPECTED_SEEDS),
        ("http://a.cn/map?at=1.5,2.5,b.cn", ["http://a.cn/map?at=1.5,2.5,b.cn"]),
        ("http://a.cn/a,b.html,https://b.cn", ["http://a.cn/a,b.html", "https://b.cn/"]),
        (
            "127.0.0.1:81,localhost,[::1]",
            ["http://127.0.0.1:81/", "http://localhost/", "http://[::1]/"],
        ),
        ("http://me:pw@例子.cn", ["http://xn--fsqu00a.cn/"]),
    ],
)
def test_argument_and_file_give_the_same_seeds(tmp_path, text, seeds):
    assert parse_seed_argument(text) == seeds
    assert read_seeds(tmp_path, text) == seeds


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("/news,Sina", "/news"),
        ("/a.html,Vue.js", "/a.html"),
        ("/news;新浪", "/news"),
        ("/a?b=1,News", "/a?b=1"),
        ("/a,1,2.html", "/a,1,2.html"),
        ("/a?ids=1,2", "/a?ids=1,2"),
        ("/a;b=c", "/a;b=c"),
    ],
)
def test_site_name_after_url_is_removed(tmp_path, line, path):
    assert read_seeds(tmp_path, "http://a.cn" + line) == ["http://a.cn" + path]


@pytest.mark.parametrize("text", ["seeds.txt", "top-1m.csv", "lists/seeds", "./a.com", "seeds", ""])
def test_missing_file_name_is_not_parsed_as_a_host(text):
    with pytest.raises(InvalidInputError):
        parse_seed_argument(text)


@settings(derandomize=True, max_examples=300)
@given(st.text(st.sampled_from('ab.:/,;"#@[]\t\n 中~\x00'), max_size=30))
def test_any_argument_gives_seeds_or_invalid_input_error(text):
    try:
        seeds = parse_seed_argument("h" + text)
    except InvalidInputError:
        return
    assert all(seed.startswith("http") for seed in seeds)


def test_origins_only_mode_yields_the_same_origins(tmp_path):
    lines = ["http://a.test/1", "http://a.test/2", "http://a.test/,http://b.test/", "c.test"]
    lines += ["http://a.test:81/", "http://a.test", "http://u:p/w@d.test/", "http://u:p/w@e.test/"]
    path = tmp_path / "seeds"
    path.write_text("\n".join(lines))
    origin_seeds, all_seeds = ([*read_seed_file(path, origins_only=flag)] for flag in (True, False))
    assert [*map(get_origin, origin_seeds)] == [
        *map(get_origin, all_seeds)
    ] and origin_seeds != all_seeds
