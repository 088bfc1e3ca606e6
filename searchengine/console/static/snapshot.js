// Focus the frame so that the keyboard scrolls it. The outer page has nothing to scroll.
const frame = document.querySelector("iframe");
addEventListener("load", () => frame.focus());

// Chromium sometimes focuses a sandboxed frame but still sends key events to this page.
addEventListener("keydown", () => {
  if (document.activeElement === frame) {
    frame.blur();
    window.focus();
    frame.focus();
  }
});
