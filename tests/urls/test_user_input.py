"""Removal of user names and passwords from URLs in user input."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.errors import InvalidInputError
from searchengine.urls.seeds import parse_seed_argument, read_seed_file
from searchengine.urls.user_input import parse_url_candidates


@pytest.mark.parametrize(
    ("text", "seeds"),
    [
        ("http://me:pa/ss@a.com/x", ["http://a.com/x"]),
        ("http://me:p,a?s#s@a.com, b.com", ["http://a.com/", "http://b.com/"]),
        ("http://me:p@ss@a.com,https://you:x/y@b.com", ["http://a.com/", "https://b.com/"]),
        ("http://a.com:8080/@me", ["http://a.com:8080/@me"]),
        ("http://a.com:8080/u/me@b.com", ["http://a.com:8080/u/me@b.com"]),
        ("http://a.com/wiki/User:me@b.com", ["http://a.com/wiki/User:me@b.com"]),
        ("http://wiki:8080/@me", ["http://wiki:8080/@me"]),
        ("http://[::1]:80/@me", ["http://[::1]/@me"]),
    ],
)
def test_userinfo_is_removed_and_at_sign_in_path_is_preserved(text, seeds):
    assert parse_seed_argument(text) == seeds


@pytest.mark.parametrize("text", ["http://me:123/4@a.com", "mailto:me@a.com", "me:pass@a.com"])
def test_ambiguous_userinfo_is_rejected(text):
    with pytest.raises(InvalidInputError):
        parse_seed_argument(text)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from(["http://", "https://", "ftp://", ""]),
    st.lists(st.sampled_from([*"/,?#@:;%[ ", "12", "QQ", "QQ"]), max_size=6).map("".join),
    st.sampled_from(["a.com", "a.com:99999", "127.0.0.1:81/x", "[::1]"]),
)
def test_password_never_appears_in_result_or_error(tmp_path_factory, scheme, password, host):
    text = f"{scheme}me:{password}QQ@{host}"
    path = tmp_path_factory.getbasetemp() / "login.txt"
    path.write_text(text)
    for parse_input in (
        parse_seed_argument,
        parse_url_candidates,
        lambda _: list(read_seed_file(path)),
    ):
        try:
            result = parse_input(text)
        except InvalidInputError as error:
            result = error
        assert "qq" not in str(result).lower().replace(str(path).lower(), "")
