// Returns the rendered page as HTML, or null if it is longer than maxLength. This runs in an
// isolated world, where the page's scripts cannot have replaced the built-in functions.
({ markerName, url, maxLength, isDocsify, navigationTargets }) => {
  // Nodes in this document load no resources and run no scripts.
  const inertDocument = document.implementation.createHTMLDocument("");
  const createElement = (name, properties) => Object.assign(inertDocument.createElement(name), properties);
  const cloneFlattened = node => {
    const assignedNodes = node.localName == "slot" && node.assignedNodes?.({ flatten: true });
    const clone = inertDocument.importNode(node, node.localName == "template");
    const children = assignedNodes?.length ? assignedNodes : (node.shadowRoot ?? node).childNodes;
    for (const child of children) clone.append(cloneFlattened(child));
    return clone;
  };
  const hasShadowRoots = [...document.querySelectorAll("*")].some(element => element.shadowRoot);
  const root = hasShadowRoots
    ? cloneFlattened(document.documentElement)
    : inertDocument.importNode(document.documentElement, true);

  for (const element of root.querySelectorAll("noscript")) element.remove();
  // docsify uses ?id= for a heading's anchor, while other routers use it to select the page.
  for (const link of isDocsify ? root.querySelectorAll("a[href*='?id=']") : []) {
    link.setAttribute("href", link.getAttribute("href").replace("?id=", "#"));
  }
  const head = root.querySelector("head") ?? root;
  const body = root.querySelector("body") ?? root;
  const currentUrl = location.href.split("#")[0];
  if (currentUrl != url.split("#")[0] && !root.querySelector("base[href]")) {
    head.prepend(createElement("base", { href: currentUrl }));
  }
  for (const href of navigationTargets) body.append(createElement("a", { href }));
  head.prepend(createElement("meta", { name: markerName }));
  const html = "<!DOCTYPE html>\n" + root.outerHTML;
  return html.length > maxLength ? null : html.toWellFormed();
}
