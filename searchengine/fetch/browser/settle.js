// Runs before a page's own scripts, and puts the page's timers on a virtual clock. They are queued,
// and fired in order whenever no request is in flight. So the crawl never waits for a timer, and no
// timeout expires while a request waits for its host's delay.
(() => {
  // Timers are fired up to this virtual time, which is later for a page that is still empty.
  const INITIAL_HORIZON_MS = 5000;
  const EMPTY_PAGE_HORIZON_MS = 15000;
  const HORIZON_AFTER_SCROLL_MS = 1000;
  // A shorter timeout runs on the real clock.
  const MIN_VIRTUAL_DELAY_MS = 20;
  const MIN_POLLS = 2;
  const SHORT_TEXT_LENGTH = 500;
  const LOADING_TEXT = /^$|loading|wait|pending|加载|稍[候后等]/i;
  // The DOM is stable once it has not changed for STABLE_MS.
  const STABLE_MS = 20;
  const STABLE_TIMEOUT_MS = 400;
  const MAX_WAIT_ROUNDS = 12;
  const WORKER_WAIT_ROUNDS = 4;
  const MAX_SCREENS = 40;

  const { setTimeout: realSetTimeout, clearTimeout: realClearTimeout, requestAnimationFrame: requestFrame } = window;
  const realPerformanceNow = performance.now.bind(performance);
  const realDateNow = Date.now;
  const timers = new Map();
  const hrefsBeforeScroll = new Set();
  // How far the virtual clock is ahead of the real one.
  let virtualMs = 0;
  let horizonMs = INITIAL_HORIZON_MS;
  let lastTimerId = 1e9;
  let requestCount = 0;
  let reportedRequestCount = 0;
  let mutationCount = 0;
  let scrollCount = 0;
  let elementCountAtScroll = -1;
  let screenCount = 0;
  let waitRounds = 0;
  let remainingWorkerRounds = 0;
  let hasIntersectionObserver = false;

  for (const name in console) if (typeof console[name] == "function") console[name] = () => {};
  window.print = () => {};
  if (window != top) return;

  const addVirtualTimer = (callback, delayMs, args, repeats) => {
    delayMs = Math.max(+delayMs || 0, MIN_VIRTUAL_DELAY_MS);
    timers.set(++lastTimerId, { callback, delayMs, args, repeats, dueMs: virtualMs + delayMs });
    return lastTimerId;
  };
  window.setTimeout = (callback, delayMs, ...args) =>
    delayMs >= MIN_VIRTUAL_DELAY_MS ? addVirtualTimer(callback, delayMs, args) : realSetTimeout(callback, delayMs, ...args);
  window.setInterval = (callback, delayMs, ...args) => addVirtualTimer(callback, delayMs, args, true);
  window.clearTimeout = window.clearInterval = id => void (timers.delete(+id) || realClearTimeout(id));
  Date.now = () => realDateNow() + virtualMs;
  performance.now = () => realPerformanceNow() + virtualMs;
  AbortSignal.timeout = delayMs => {
    const controller = new AbortController();
    addVirtualTimer(() => controller.abort(new DOMException("signal timed out", "TimeoutError")), delayMs, []);
    return controller.signal;
  };
  Object.defineProperty(XMLHttpRequest.prototype, "timeout", { get: () => 0, set() {} });

  const observeCalls = (object, name, onCall) => {
    object[name] = new Proxy(object[name], {
      apply: (...call) => (onCall(), Reflect.apply(...call)),
      construct: (...call) => (onCall(), Reflect.construct(...call)),
    });
  };
  // The DevTools protocol does not show a request's cache mode, and a header would need a CORS
  // preflight. So the mode is passed in the URL's fragment, which tab.py reads.
  window.fetch = new Proxy(window.fetch, {
    apply(fetch, self, args) {
      const cacheMode = args[1]?.cache ?? args[0]?.cache;
      const method = args[1]?.method ?? args[0]?.method ?? "GET";
      if (!["no-store", "no-cache", "reload"].includes(cacheMode) || !/^GET$/i.test(method)) {
        return Reflect.apply(fetch, self, args);
      }
      return (async () => {
        const request = new Request(...args);
        return fetch(request.url.split("#")[0] + "#searchengine-no-cache", request);
      })();
    },
  });
  observeCalls(window, "fetch", () => requestCount++);
  observeCalls(XMLHttpRequest.prototype, "send", () => requestCount++);
  observeCalls(window, "Worker", () => (remainingWorkerRounds = WORKER_WAIT_ROUNDS));
  observeCalls(IntersectionObserver.prototype, "observe", () => (hasIntersectionObserver = true));
  new MutationObserver(records => {
    mutationCount++;
    for (const { addedNodes } of records) {
      for (const node of addedNodes) if (node.src && node.localName == "script") requestCount++;
    }
  }).observe(document, { childList: true, characterData: true, subtree: true });

  const sleep = delayMs => new Promise(resolve => realSetTimeout(resolve, delayMs));
  const waitForFrame = () =>
    Promise.race([new Promise(resolve => requestFrame(() => realSetTimeout(resolve))), sleep(500)]);
  const countElements = () => document.getElementsByTagName("*").length;
  const isPageEmpty = () => (document.body?.innerText.length ?? 0) < 40 && !document.links.length;
  const hasNewRequest = () => requestCount != reportedRequestCount;

  async function waitUntilStable() {
    const deadline = realPerformanceNow() + STABLE_TIMEOUT_MS;
    let previousCount = -1;
    while (previousCount != mutationCount && realPerformanceNow() < deadline) {
      previousCount = mutationCount;
      await Promise.all([sleep(STABLE_MS), waitForFrame()]);
    }
  }

  // After MIN_POLLS requests, a timer runs only while the page is short and is loading or changing.
  function shouldPollAgain(timer) {
    const text = document.body?.innerText.trim() ?? "";
    const hasChanged = text != timer.previousText;
    timer.previousText = text;
    return timer.pollCount < MIN_POLLS || (text.length < SHORT_TEXT_LENGTH && (hasChanged || LOADING_TEXT.test(text)));
  }

  // Fires timers in order, up to the horizon or until one sends a request. Returns how many were due.
  async function fireTimers() {
    for (let dueCount = 0; ; dueCount++) {
      let id, timer;
      for (const entry of timers) if (!timer || entry[1].dueMs < timer.dueMs) [id, timer] = entry;
      if (!timer || timer.dueMs > horizonMs || hasNewRequest()) return dueCount;
      if (timer.pollCount && !shouldPollAgain(timer)) {
        timers.delete(id);
        continue;
      }
      virtualMs = Math.max(virtualMs, timer.dueMs);
      if (timer.repeats) timer.dueMs = virtualMs + timer.delayMs;
      else timers.delete(id);
      try {
        if (typeof timer.callback == "function") timer.callback.apply(window, timer.args);
        else (0, eval)(timer.callback);
      } catch {}
      if (hasNewRequest()) timer.pollCount = (timer.pollCount ?? 0) + 1;
      await scheduler.postTask(() => {}, { priority: "background" });
    }
  }

  async function scrollToBottom() {
    // A virtualized list removes the items that leave the viewport.
    for (const link of document.links) hrefsBeforeScroll.add(link.href);
    const page = document.scrollingElement ?? document.documentElement;
    const scrollContainers = [...document.querySelectorAll("div, main, section, ul, ol")].filter(
      element => element.scrollHeight > element.clientHeight + 50 && /auto|scroll/.test(getComputedStyle(element).overflowY));
    while (hasIntersectionObserver && screenCount++ < MAX_SCREENS && page.scrollTop + 2 * innerHeight < page.scrollHeight) {
      page.scrollBy({ top: innerHeight, behavior: "instant" });
      await waitForFrame();
    }
    const previousTop = page.scrollTop;
    for (const element of [page, ...scrollContainers]) element.scrollTo({ top: element.scrollHeight, behavior: "instant" });
    if (page.scrollTop == previousTop) document.dispatchEvent(new Event("scroll", { bubbles: true }));
  }

  // Advances the page by one step, and returns true once it has settled. tab.py calls this whenever
  // no request is in flight.
  async function settlePage(maxScrolls) {
    if (!hasNewRequest()) await waitUntilStable();
    if (hasNewRequest()) {
      // By the time this returns, the caller has received the request's event, and will wait for it.
      reportedRequestCount = requestCount;
      return false;
    }
    if (document.readyState != "complete" && waitRounds++ < MAX_WAIT_ROUNDS) return false;
    if (await fireTimers()) return false;
    if (remainingWorkerRounds > 0 || (isPageEmpty() && waitRounds < MAX_WAIT_ROUNDS)) {
      if (remainingWorkerRounds-- <= 0) {
        horizonMs = EMPTY_PAGE_HORIZON_MS;
        waitRounds++;
      }
      await sleep(100);
      return false;
    }
    if (scrollCount < maxScrolls && countElements() > elementCountAtScroll) {
      scrollCount++;
      elementCountAtScroll = countElements();
      horizonMs = Math.max(horizonMs, virtualMs + HORIZON_AFTER_SCROLL_MS);
      await scrollToBottom();
      return false;
    }
    for (const link of document.links) hrefsBeforeScroll.delete(link.href);
    for (const href of hrefsBeforeScroll) document.body?.append(Object.assign(document.createElement("a"), { href }));
    return true;
  }
  Object.defineProperty(window, "searchengineSettle", { value: settlePage });
  Object.defineProperty(window, "searchengineIsDocsify", { get: () => !!(window.$docsify || window.Docsify) });
})();
