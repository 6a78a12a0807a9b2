// The dialog in which the user chooses a class, for a group or for one photo.
const MAX_CHOICES = 60;
// The default double-click interval of Windows and macOS, in milliseconds.
const DOUBLE_CLICK_INTERVAL = 500;
let debounceTimer;

// Ignore the pointer after the page changes under it, so that the second click of a double click presses nothing.
function debouncePointer() {
  document.body.classList.add("debouncing");
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(() => document.body.classList.remove("debouncing"), DOUBLE_CLICK_INTERVAL);
}

function appendRender(parent, label) {
  const { render } = pageData.labels[label];
  if (render) appendElement(parent, "img", { src: render, alt: "" });
  else appendElement(parent, "div", { class: "none", "aria-hidden": true }, label === pageData.unknown ? "?" : "");
}

function closeChooser() {
  getElement("chooser").close();
  debouncePointer();
}

// An exact match is first, so that Enter on "1" never selects "10". `rankedLabels` follow, and then all the others.
function renderChoices(rankedLabels, onChoose) {
  const searchText = getElement("search").value.trim(),
    normaliseName = text => text.toLowerCase().replaceAll("_", " "),
    getName = label => pageData.labels[label].name;
  const scoreMatch = label =>
    (getName(label) === searchText) + (normaliseName(getName(label)) === normaliseName(searchText));
  const matches = [...new Set([...rankedLabels, ...pageData.labels.keys()])]
    .filter(label => normaliseName(getName(label)).includes(normaliseName(searchText)))
    .sort((a, b) => scoreMatch(b) - scoreMatch(a));
  getElement("choices").replaceChildren();
  for (const label of matches.slice(0, MAX_CHOICES)) {
    const button = appendElement(getElement("choices"), "button");
    appendRender(button, label);
    button.append(
      ...getName(label)
        .split(/(?<=_)/)
        .flatMap(segment => [segment, document.createElement("wbr")]),
    );
    button.onclick = () => {
      closeChooser();
      onChoose(label);
    };
  }
  const overflowHint = matches.length > MAX_CHOICES ? `Type to find the other ${matches.length - MAX_CHOICES}.` : "";
  getElement("more").textContent = matches.length ? overflowHint : "No class has that name.";
}

// Show the photos `rows` above the choices, and call `onChoose` with the chosen label.
function openChooser(rows, rankedLabels, onChoose) {
  getElement("preview").replaceChildren();
  for (const row of rows) appendElement(getElement("preview"), "img", { src: pageData.photos[row].image, alt: "" });
  getElement("search").value = "";
  getElement("search").oninput = () => renderChoices(rankedLabels, onChoose);
  renderChoices(rankedLabels, onChoose);
  // A dialog restores the previous focus when it closes. On the button that opened it, Enter would open it again.
  getElement("card").focus({ preventScroll: true });
  getElement("chooser").showModal();
  debouncePointer();
  // An on-screen keyboard would cover the choices.
  if (matchMedia("(hover: none)").matches) getElement("cancel").focus();
}

getElement("cancel").onclick = closeChooser;
getElement("search").onkeydown = event => {
  if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
  event.preventDefault();
  if (event.key === "Escape") closeChooser();
  else if (!event.repeat) getElement("choices").firstChild?.click();
};
