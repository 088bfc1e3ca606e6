"""The default value of each setting. docs/settings.md explains them.

To change one, set it in settings.py or searchengine.toml, not here: a resumed job treats a value
from settings.py as an override only if it differs from the default below.
"""

from searchengine import __version__

USER_AGENT = f"searchengine/{__version__} (search engine crawler)"

# Storage
DATA_DIR = "data"
DOC_RAW_MAX_BYTES = 1 << 30
DOC_RAW_COMPRESS = False
KEEP_VERSIONS_SECONDS: float | None = None
WARC_DIR: str | None = None
WARC_MAX_BYTES = 1_000_000_000
DISK_MIN_FREE_BYTES = 256 << 20
BLOOM_CAPACITY = 1_000_000

# Multiple workers
CRAWL_WORKERS: int | str = "auto"
REDIS_URL: str | None = None
REDIS_CRAWL = "portal"
REDIS_START_URLS_KEY = "%(name)s:start_urls"
REDIS_LEASE_SECONDS = 12
REDIS_FORGET_DONE = False
MAX_IDLE_TIME_BEFORE_CLOSE: float | None = None

# Order and freshness
CRAWL_ORDER = "bfs"
FRONTIER_MAX_WAITING = 0
REFRESH_MIN_SECONDS = 3600
REVISIT_MIN_SECONDS = 60
LOSS_CONFIRM_SECONDS = 2 * 86400
SITEMAPS_ENABLED = True
OWN_HOSTS: list[str] = []
ACTION_LINKS_ENABLED = False

# Documents
DOCUMENTS_ENABLED = False
DOCUMENT_MAX_SECONDS = 30
DOCUMENT_MAX_MEMORY_BYTES = 1 << 30

# Rendering
RENDER = "never"
RENDER_BROWSER: str | None = None
RENDER_TABS = 8
RENDER_MAX_SECONDS = 20
RENDER_MAX_MEMORY_BYTES = 1 << 30
RENDER_MAX_SCROLLS = 20
RENDER_CACHE_BYTES = 64 << 20

# Signing in
COOKIES_FILE: str | None = None
HOST_HEADERS: dict[str, dict[str, str]] = {}

# Politeness
ROBOTSTXT_OBEY = True
ROBOTSTXT_MAX_CRAWL_DELAY = 300
DOWNLOAD_DELAY = 1
CONCURRENT_REQUESTS = 256
CONCURRENT_REQUESTS_PER_DOMAIN = 1
CONCURRENT_REQUESTS_PER_ADDRESS = 8
RETRY_TIMES = 3
RETRY_LAST_SECONDS = 30
HOST_GIVE_UP_SECONDS = 6 * 3600
OUTAGE_GIVE_UP_SECONDS = 24 * 3600

# Limits
DOWNLOAD_MAXSIZE = 16 << 20
DOWNLOAD_TIMEOUT = 60
CONNECTION_KEEPALIVE_TIMEOUT = 4
DNS_TIMEOUT = 10
DNSCACHE_SIZE = 50_000
DNS_SERVERS: list[str] = []
REDIRECT_MAX_TIMES = 10
RESPONSE_MAX_ACTIVE_SIZE = 20 << 20
DEPTH_LIMIT = 0
URLLENGTH_LIMIT = 2083
MAX_LINKS_PER_PAGE = 20_000
MAX_LINK_CHAIN = 10_000
HOST_BUDGET = 1_000_000
DOMAIN_BUDGET = 10_000_000
SUBDOMAIN_BUDGET = 1000
QUERY_BUDGET = 10_000
TRAP_PAGES = 40
SPECULATIVE_ATTEMPTS = 3

# Safety
ALLOWED_NETWORKS: list[str] = []
DOWNLOAD_VERIFY_CERTIFICATES = True
TELNETCONSOLE_ENABLED = False
REMOTE_CONTROL_ENABLED = False
COOKIES_ENABLED = False

# Output
LOG_LEVEL = "INFO"
LOGSTATS_INTERVAL = 10
FEED_EXPORT_ENCODING = "utf-8"
FEED_EXPORTERS = {"csv": "searchengine.extensions.exporters.SpreadsheetSafeCsvExporter"}
DEFAULT_REQUEST_HEADERS = {
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
}

# Components
ASYNCIO_EVENT_LOOP = "uvloop.Loop"
SCHEDULER = "searchengine.scheduler.FrontierScheduler"
DUPEFILTER_CLASS = "searchengine.dupefilters.BloomDupeFilter"
DOWNLOADER = "searchengine.engine.downloader.Downloader"
DOWNLOAD_HANDLERS = {
    "http": "searchengine.engine.handler.GuardedHttpHandler",
    "https": "searchengine.engine.handler.GuardedHttpHandler",
    "data": None,
    "file": None,
    "ftp": None,
    "s3": None,
}
DOWNLOADER_MIDDLEWARES = {
    "searchengine.middlewares.linkfilter.LinkFilterMiddleware": 50,
    "searchengine.middlewares.documents.DocumentsMiddleware": 60,
    "searchengine.middlewares.listings.ListingsMiddleware": 80,
    "searchengine.middlewares.robots.RobotsMiddleware": 100,
    "searchengine.middlewares.httpauth.HttpAuthMiddleware": 300,
    "searchengine.middlewares.retry.RetryMiddleware": 550,
    "searchengine.middlewares.redirect.RedirectMiddleware": 600,
    "searchengine.middlewares.recrawl.RecrawlMiddleware": 650,
    "searchengine.middlewares.cookies.HostCookiesMiddleware": 700,
    "searchengine.middlewares.credentials.CredentialsMiddleware": 710,
    # The components above and the download handler replace these.
    "scrapy.downloadermiddlewares.offsite.OffsiteMiddleware": None,
    "scrapy.downloadermiddlewares.robotstxt.RobotsTxtMiddleware": None,
    "scrapy.downloadermiddlewares.uriuserinfo.UriUserInfoMiddleware": None,
    "scrapy.downloadermiddlewares.httpauth.HttpAuthMiddleware": None,
    "scrapy.downloadermiddlewares.downloadtimeout.DownloadTimeoutMiddleware": None,
    "scrapy.downloadermiddlewares.defaultheaders.DefaultHeadersMiddleware": None,
    "scrapy.downloadermiddlewares.useragent.UserAgentMiddleware": None,
    "scrapy.downloadermiddlewares.retry.RetryMiddleware": None,
    "scrapy.downloadermiddlewares.redirect.MetaRefreshMiddleware": None,
    "scrapy.downloadermiddlewares.httpcompression.HttpCompressionMiddleware": None,
    "scrapy.downloadermiddlewares.redirect.RedirectMiddleware": None,
    "scrapy.downloadermiddlewares.stats.DownloaderStats": None,
}
SPIDER_MIDDLEWARES = {
    "scrapy.spidermiddlewares.urllength.UrlLengthMiddleware": None,
    "scrapy.spidermiddlewares.metacopy.MetaCopyDetectionMiddleware": None,
}
ITEM_PIPELINES = {"searchengine.pipelines.StorePipeline": 500}
EXTENSIONS = {
    "searchengine.extensions.session.SessionExtension": 0,
    "searchengine.extensions.compression.Compression": 500,
    "searchengine.extensions.monitor.Monitor": 500,
    "searchengine.extensions.progress.Progress": 500,
    "searchengine.extensions.tuning.Tuning": 500,
    "scrapy.extensions.logstats.LogStats": None,
    "scrapy.extensions.spiderstate.SpiderState": None,
    "scrapy.extensions.throttle.AutoThrottle": None,
}

# Text and search
CONTENT_SELECTORS: dict[str, str] | None = None
INDEX_USER_DICT: str | None = None
INDEX_SUMMARY_ONLY: bool | None = None
INDEX_WORKERS = 0
OPENSEARCH_URL: str | None = None
SERVE_ALLOWED_HOSTS: list[str] = []
