// Suggestions under the search box, as an ARIA combobox. The form works without them.
const searchInput = document.querySelector(".query input[name=q]");
const list = Object.assign(document.createElement("ul"), { id: "suggestions", hidden: true });
let pendingRequest;
let selectedIndex = -1;
let userInput = searchInput.value;

list.role = "listbox";
list.ariaLabel = "Suggestions";
Object.assign(searchInput, { role: "combobox", ariaAutoComplete: "list", ariaExpanded: "false" });
searchInput.setAttribute("aria-controls", list.id);
searchInput.form.append(list);

function showSuggestions(texts) {
  pendingRequest?.abort();
  list.replaceChildren(...texts.map((textContent, index) =>
    Object.assign(document.createElement("li"), { textContent, id: `suggestion-${index}`, role: "option", dir: "auto" })));
  list.hidden = !texts.length;
  searchInput.ariaExpanded = String(!list.hidden);
  searchInput.removeAttribute("aria-activedescendant");
  selectedIndex = -1;
}

// Moving past either end of the list restores the user's own input.
function moveSelection(step) {
  const options = [...list.children];
  const positionCount = options.length + 1;
  selectedIndex = (selectedIndex + 1 + step + positionCount) % positionCount - 1;
  options.forEach((option, index) => { option.ariaSelected = String(index === selectedIndex); });
  searchInput.setAttribute("aria-activedescendant", options[selectedIndex]?.id ?? "");
  searchInput.value = options[selectedIndex]?.textContent ?? userInput;
}

searchInput.addEventListener("input", async () => {
  userInput = searchInput.value;
  pendingRequest?.abort();
  pendingRequest = new AbortController();
  const { signal } = pendingRequest;
  try {
    const response = await fetch(`/api/suggest?${new URLSearchParams({ q: userInput })}`, { signal });
    showSuggestions(response.ok ? (await response.json())[1] : []);
  } catch {
    if (!signal.aborted) showSuggestions([]);
  }
});

searchInput.addEventListener("keydown", (event) => {
  // During composition, these keys belong to the input method.
  if (event.isComposing || list.hidden) return;
  if (event.key === "ArrowDown" || event.key === "ArrowUp") {
    moveSelection(event.key === "ArrowDown" ? 1 : -1);
  } else if (event.key === "Escape") {
    searchInput.value = userInput;
    showSuggestions([]);
  } else {
    return;
  }
  event.preventDefault();
});

searchInput.addEventListener("blur", () => showSuggestions([]));
list.addEventListener("mousedown", (event) => event.preventDefault());
list.addEventListener("click", ({ target }) => {
  if (target.role !== "option") return;
  searchInput.value = target.textContent;
  searchInput.form.requestSubmit();
});
