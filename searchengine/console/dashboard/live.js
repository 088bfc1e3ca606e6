// Refreshes the dashboard. The server renders and escapes the HTML; this script only inserts it.
const liveRegion = document.getElementById("live");
const staleNotice = document.getElementById("stale");
const FOCUSABLE_SELECTOR = "a, code[tabindex]";
const REFRESH_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 15000;

// Returns whether replacing the content would discard selected text or a link being clicked.
function isUserInteracting() {
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && liveRegion.contains(selection.anchorNode);
  return (hasSelection && !document.activeElement.matches("code")) || liveRegion.querySelector("a:active");
}

// Replaces the content with `html`. Focus moves to the same link or command, or else to the element at its index.
function replaceContent(html) {
  const focused = document.activeElement;
  const focusIndex = [...liveRegion.querySelectorAll(FOCUSABLE_SELECTOR)].indexOf(focused);
  const { scrollX, scrollY } = window;
  liveRegion.innerHTML = html;
  if (focusIndex >= 0) {
    const elements = [...liveRegion.querySelectorAll(FOCUSABLE_SELECTOR)];
    const isSame = (element) => (element.href ?? element.textContent) === (focused.href ?? focused.textContent);
    const atIndex = elements[Math.min(focusIndex, elements.length - 1)];
    (atIndex && isSame(atIndex) ? atIndex : (elements.find(isSame) ?? atIndex))?.focus({ preventScroll: true });
  }
  scrollTo(scrollX, scrollY);
}

// Fetches and shows the current report. Returns why the page is stale, or "" if it was updated.
async function updateContent() {
  try {
    const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
    const response = await fetch("/crawl/live" + location.search, { signal });
    if (!response.ok) throw new Error(response.statusText);
    const html = await response.text();
    const error = new DOMParser().parseFromString(html, "text/html").querySelector("[role=alert]");
    if (error && liveRegion.querySelector(".job-summary")) return `${error.textContent}. These values are out of date.`;
    if (isUserInteracting()) return "Updates are paused while text is selected.";
    replaceContent(html);
    return "";
  } catch {
    return "The server does not respond, so these values are out of date.";
  }
}

async function pollReport() {
  if (!document.hidden) {
    staleNotice.textContent = await updateContent();
    staleNotice.hidden = !staleNotice.textContent;
  }
  setTimeout(pollReport, REFRESH_INTERVAL_MS);
}

// The text of a focused command is selected, so that it can be copied.
liveRegion.addEventListener("focusin", ({ target }) => {
  if (target.matches("code")) getSelection().selectAllChildren(target);
});
liveRegion.addEventListener("focusout", ({ target }) => {
  if (target.matches("code")) getSelection().removeAllRanges();
});
liveRegion.addEventListener("copy", () => setTimeout(() => getSelection().removeAllRanges(), 200));
setTimeout(pollReport, REFRESH_INTERVAL_MS);
