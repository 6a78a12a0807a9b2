const TITLES = { groups: "Groups", spot: "Spot check" };
const HELP = {
  groups:
    "First drop any outliers, with a tap or their number key. A dropped photo can have its own label. " +
    "Then confirm the class of the rest, or choose another. " +
    (pageData.showsDetections
      ? "A label also confirms the box, so drop a box that does not fit its part. Unknown is a box that shows no part. "
      : "Unknown is none of the classes. ") +
    "The most useful groups come first, so you can stop at any group.",
  spot:
    "These photos are a random sample, and their labels are never trained on. Check each one before you confirm, " +
    "and skip only those that you cannot identify: skipping difficult photos inflates the accuracy.",
};
const KEYS = { Enter: "confirm", c: "other", u: "unknown", s: "skip", ArrowLeft: "back", ArrowRight: "forward" };
const formatPercent = fraction => `${(100 * fraction).toFixed(0)}%`;
const formatPhotoCount = count => `${count.toLocaleString("en")} photo${count === 1 ? "" : "s"}`;
const getCurrent = () => [pageData[state.tab][state.index[state.tab]], state[state.tab][state.index[state.tab]]];
const getProposedLabel = (query, answer) => (isLabel(answer.label) ? answer.label : query.ranked_labels[0]);
const listKeptRows = (query, answer) => query.rows.filter(row => !answer.dropped.includes(row));
const countUnanswered = tab => state[tab].filter(({ label }) => label === null).length;

// Return the most probable labels of the current query, other than the proposed one.
function listAlternativeLabels() {
  const [query, answer] = getCurrent();
  return query.ranked_labels.filter(label => label !== getProposedLabel(query, answer));
}

function toggleDropped(row) {
  const answer = getCurrent()[1];
  if (answer.dropped.includes(row)) answer.dropped.splice(answer.dropped.indexOf(row), 1);
  else answer.dropped.push(row);
  delete answer.photoLabels[row];
  handleChange();
}

function chooseOwnLabel(row) {
  openChooser([row], listAlternativeLabels(), label => {
    getCurrent()[1].photoLabels[row] = label;
    handleChange();
  });
}

// Return the row that the L key labels: the last dropped one without a label of its own, or else the last dropped one.
function findRowToLabel({ dropped, photoLabels }) {
  return dropped.findLast(row => !(row in photoLabels)) ?? dropped.at(-1);
}

function renderPhoto(query, answer, row, index) {
  const { image, path } = pageData.photos[row],
    isDropped = answer.dropped.includes(row),
    ownLabel = pageData.labels[answer.photoLabels[row]];
  const cell = appendElement(getElement("photos"), "div", { class: ownLabel ? "labelled" : "" });
  const button = appendElement(cell, "button", { class: "photo", title: path, "aria-pressed": isDropped });
  appendElement(button, "img", { src: image, alt: `Drop ${path}` });
  if (query.rows.length === 1) return button.setAttribute("tabindex", -1);
  appendElement(button, "kbd", {}, index + 1);
  button.onclick = () => {
    const hadKeyboardFocus = button.matches(":focus-visible");
    toggleDropped(row);
    if (hadKeyboardFocus) getElement("photos").children[index].firstChild.focus();
  };
  if (!isDropped) return;
  const labelButton = appendElement(cell, "button", { class: "relabel" }, `${ownLabel?.name ?? "Label it"} `);
  if (row === findRowToLabel(answer)) appendElement(labelButton, "kbd", {}, "L");
  labelButton.onclick = () => chooseOwnLabel(row);
}

function renderQuery(query, answer) {
  const label = getProposedLabel(query, answer),
    predictionCaption = `${answer.label === SKIPPED ? "Skipped. " : ""}The model says`;
  appendRender(getElement("proposed"), label);
  appendElement(
    appendElement(getElement("proposed"), "figcaption", {}, isLabel(answer.label) ? "Your label" : predictionCaption),
    "strong",
    {},
    pageData.labels[label].name,
  );
  getElement("photos").style.setProperty("--columns", Math.ceil(Math.sqrt(query.rows.length)));
  query.rows.forEach((row, index) => renderPhoto(query, answer, row, index));
}

function renderPage() {
  const { tab } = state,
    total = pageData[tab].length,
    index = state.index[tab],
    [query, answer] = getCurrent();
  for (const [id, title] of Object.entries(TITLES)) {
    getElement(id).textContent = `${title} ${pageData[id].length - countUnanswered(id)}/${pageData[id].length}`;
    getElement(id).setAttribute("aria-pressed", id === tab);
    getElement(id).hidden = !pageData[id].length;
  }
  Object.assign(getElement("progress"), { max: total, value: total - countUnanswered(tab) });
  for (const id of ["proposed", "photos"]) getElement(id).replaceChildren();
  for (const id of ["confirm", "other", "unknown", "skip", "forward"]) getElement(id).disabled = !query;
  getElement("back").disabled = index === 0;
  getElement("save").classList.toggle("primary", !query);
  getElement("help").textContent = query ? HELP[tab] : "";
  if (query) {
    const size = query.cluster_size > query.rows.length ? `, from ${formatPhotoCount(query.cluster_size)}` : "";
    getElement("position").textContent = `${tab === "spot" ? "Photo" : "Group"} ${index + 1} of ${total}${size}`;
    renderQuery(query, answer);
  } else {
    const spotCheckHint =
      tab === "groups" && countUnanswered("spot") ? ", or first measure the model with the spot check" : "";
    getElement("position").textContent = `No items remain. Save the CSV${spotCheckHint}.`;
  }
  const { count, correctCount, low, high } = scoreSpotCheck();
  getElement("accuracy").textContent = count
    ? `Spot check: ${correctCount} of ${count} predictions are correct, which is ${formatPercent(correctCount / count)} ` +
      `(95% interval ${formatPercent(low)} to ${formatPercent(high)}).`
    : "";
  getElement(query ? "card" : "save").focus({ preventScroll: true });
}

// The saved file is out of date once an answer changes.
function handleChange() {
  getElement("saved").hidden = true;
  saveState();
  renderPage();
}

function moveBy(offset) {
  state.index[state.tab] += offset;
  saveState();
  renderPage();
}

function submitLabel(label) {
  getCurrent()[1].label = label;
  state.index[state.tab] += 1;
  handleChange();
  debouncePointer();
}

getElement("confirm").onclick = () => submitLabel(getProposedLabel(...getCurrent()));
getElement("unknown").onclick = () => submitLabel(pageData.unknown);
getElement("skip").onclick = () => submitLabel(SKIPPED);
getElement("back").onclick = () => moveBy(-1);
getElement("forward").onclick = () => moveBy(1);
getElement("other").onclick = () => openChooser(listKeptRows(...getCurrent()), listAlternativeLabels(), submitLabel);
for (const tab of Object.keys(TITLES)) {
  getElement(tab).onclick = () => {
    state.tab = tab;
    moveBy(0);
  };
}
getElement("save").onclick = () => {
  const { labelCount, file } = buildCsv();
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: pageData.file }).click();
  getElement("count").textContent = labelCount
    ? `Saved ${pageData.file}, with labels for ${formatPhotoCount(labelCount)} to train on.`
    : `Saved ${pageData.file}. It has no training labels until you label a group.`;
  getElement("train").hidden = !labelCount;
  getElement("saved").hidden = false;
  renderPage();
  debouncePointer();
};

function findButtonForKey(key) {
  if (/^[1-9]$/.test(key)) return getElement("photos").children[key - 1]?.firstChild;
  if (key.toLowerCase() === "l") return document.querySelector(".relabel:has(kbd)");
  return getElement(KEYS[key] ?? KEYS[key.toLowerCase()]);
}
addEventListener("keydown", event => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target.closest("dialog")) return;
  // Enter presses a button that the user tabbed to, unless that is a photo.
  const button = key === "Enter" && target.matches("button:not(.photo)") ? target : findButtonForKey(key);
  if (!button) return;
  event.preventDefault();
  // Ignore auto-repeat, which would label photos that the user has not seen.
  if (!event.repeat) button.click();
});
// Synchronise with other browser tabs that have this page open.
addEventListener("storage", () => {
  getElement("chooser").close();
  loadState();
  renderPage();
});
loadState();
renderPage();
