"""Generators of deterministic text and realistic pages, for tests of the extractor."""

from random import Random

_WORDS = """river harbour morning council winter garden bridge market letter village engine teacher
window island report forest season kitchen railway museum walked carried opened followed measured
repaired visited counted quiet early narrow bright careful distant the the a of and with near"""
_HAN_CHARACTERS = (
    "城市江河清晨议会冬天花园桥梁市场书信村庄机器教师窗户岛屿报告森林季节厨房铁路博物馆"
)
NOTICE = "All our articles are checked by two editors, and we correct any mistake within a day."


def make_paragraph(seed, sentence_count=3):
    rng = Random(seed)
    sentences = (" ".join(rng.choices(_WORDS.split(), k=12)) for _ in range(sentence_count))
    return " ".join(f"{text.capitalize()}, as usual." for text in sentences)


def make_chinese_paragraph(seed, clause_count=6):
    rng = Random(seed)
    return (
        "，".join("".join(rng.choices(_HAN_CHARACTERS, k=11)) for _ in range(clause_count)) + "。"
    )


def make_link_list(*labels):
    return (
        "<ul>"
        + "".join(f'<li><a href="/{index}">{label}</a></li>' for index, label in enumerate(labels))
        + "</ul>"
    )


def make_article_page(name, content="", *, head=""):
    """Return an article in a site template that has no semantic tags or class names.

    The template's NOTICE is in the same container as the article's paragraphs.
    """
    content = content or "".join(f"<p>{make_paragraph(f'{name}{index}')}</p>" for index in range(3))
    menu = make_link_list("Home", "Sport", "Weather", "Crossword")
    return (
        f"<html><head><title>{name} - Town desk - The Courier</title>{head}"
        '<meta name=description content="The paper of the estuary"></head><body>'
        f"<div><img alt='Courier emblem'>{menu}</div>"
        f"<div><h2>{name}</h2>{content}<p>{NOTICE}</p></div>"
        f"<div>{name}.txt<span> · Last modified: 2024/05/0{len(name) % 9 + 1}</span></div>"
        "<div>Printed and published by Courier Newspapers.</div></body></html>"
    )
