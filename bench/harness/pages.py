"""Generates Chinese and English pages with the markup of a typical news portal."""

from collections.abc import Sequence
from itertools import accumulate
from random import Random

CHINESE_WORDS = """
的 了 在 和 新闻 中国 发展 经济 市场 技术 城市 研究 公司 数据 网络 教育 大学 学生 文化
历史 体育 比赛 足球 球队 冠军 汽车 能源 电池 手机 芯片 软件 搜索 引擎 人工智能 科学 实验 医院 健康
医生 旅游 铁路 机场 天气 气温 农业 粮食 银行 股票 投资 价格 增长 企业 产品 服务 用户 记者 报道 表示
认为 发布 提高 建设 合作 国际 北京 上海 深圳 成都 长江 电影 音乐 博物馆 图书馆 环境 保护 今年 未来
已经 正在 继续 重要 主要 问题 计划 项目 会议 专家 居民 社区 交通 安全 卫星 航天 海洋 森林"""
ENGLISH_WORDS = """the of and to in a for on with new said year market city research company data
network school student culture history sport match football team champion car energy battery phone
chip software search engine science experiment hospital health doctor travel railway airport weather
farm harvest bank share investment price growth product service user report announced expects builds
opens improves world river film music museum library environment future already important problem
plan project meeting expert resident traffic safety satellite ocean forest between after during"""

_ENGLISH_SHARE = 0.4
_HEAD_TEMPLATE = """<!DOCTYPE html>
<html lang="{language}"><head><meta charset="{charset}">
<title>{title}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="description" content="{title}">
<style>{style}</style>
<script>{script}</script>
</head><body>
<header class="top"><a href="/private/login.html">登录 Sign in</a></header>
"""
_STYLE_TEMPLATE = (
    ".col-{0} .list li>a:hover{{color:#c{0:02d};margin:0 {0}px;font:14px/1.5 sans-serif}}\n"
)
_SCRIPT_TEMPLATE = (
    'window.slots=window.slots||[];slots.push({{id:{0},html:"<div class=ad>"+{0}+"</div>"}});\n'
)
_ITEM_TEMPLATES = (
    '<li><a href="{}">{}</a></li>\n',
    '<li class="item"><a href="{}" target="_blank">{}</a><span class="time">08:30</span></li>\n',
    '<li><a class="pic" href="{}"><img src="/img/thumb.jpg" alt="" width="120">{}</a></li>\n',
)


class TextGenerator:
    """Generates text in one language, with word frequencies that follow Zipf's law."""

    def __init__(
        self, language_code: str, words: str, separator: str, sentence_end: str, rng: Random
    ) -> None:
        self.code = language_code
        self._separator = separator
        self._rng = rng
        self._words = words.split()
        self._weights = list(accumulate(1 / (rank + 3) for rank in range(len(self._words))))
        sentences = [self.generate_phrase(rng.randint(6, 20)) + sentence_end for _ in range(4000)]
        self.paragraphs = [f"<p>{''.join(rng.sample(sentences, 4))}</p>\n" for _ in range(4000)]
        self.headlines = [self.generate_phrase(rng.randint(2, 6)) for _ in range(2000)]

    def generate_phrase(self, word_count: int) -> str:
        words = self._rng.choices(self._words, cum_weights=self._weights, k=word_count)
        return self._separator.join(words)


class PageGenerator:
    """Generates HTML pages. The same ``seed`` and sequence of calls produce the same pages."""

    def __init__(self, seed: int = 0, charset: str = "utf-8") -> None:
        self.rng = Random(seed)
        self._charset = charset
        self._chinese = TextGenerator("zh-CN", CHINESE_WORDS, "", "。", self.rng)
        self._english = TextGenerator("en", ENGLISH_WORDS, " ", ". ", self.rng)

    def generate_page(self, name: str, hrefs: Sequence[str], size: int) -> bytes:
        """Return a page of slightly more than ``size`` bytes that links to ``hrefs``.

        ``name`` is added to the title, to make the page unique.
        """
        language = self._english if self.rng.random() < _ENGLISH_SHARE else self._chinese
        title = f"{language.generate_phrase(5)} {name}"
        head = _HEAD_TEMPLATE.format(
            language=language.code,
            charset=self._charset,
            title=title,
            style="".join(map(_STYLE_TEMPLATE.format, range(size // 1500))),
            script="".join(map(_SCRIPT_TEMPLATE.format, range(size // 1000))),
        )
        navigation = self._render_navigation(hrefs, language)
        chunks = [f"{head}{navigation}<main><article><h1>{title}</h1>\n".encode(self._charset)]
        remaining_bytes = size - len(chunks[0])
        while remaining_bytes > 0:
            chunks.append(self.rng.choice(language.paragraphs).encode(self._charset))
            remaining_bytes -= len(chunks[-1])
        return b"".join(chunks) + b"</article></main></body></html>\n"

    def _render_navigation(self, hrefs: Sequence[str], language: TextGenerator) -> str:
        """Return a ``<nav>`` element that links to ``hrefs``, in lists of ten."""
        texts = self.rng.choices(language.headlines, k=len(hrefs))
        blocks = []
        for start in range(0, len(hrefs), 10):
            end = start + 10
            template = _ITEM_TEMPLATES[start // 10 % len(_ITEM_TEMPLATES)]
            items = "".join(map(template.format, hrefs[start:end], texts[start:end]))
            blocks.append(f'<div class="col-{start}"><ul class="list">\n{items}</ul></div>\n')
        return f"<nav>{''.join(blocks)}</nav>\n"
