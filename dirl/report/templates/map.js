const points = JSON.parse(getElement("points").textContent);
const [WIDTH, HEIGHT, MARGIN, HIT_RADIUS] = [480, 360, 12, 24];
const markers = [];
let selectedMarker = null;

function setGroupColour(element, group) {
  if (group < 10) element.classList.add(`c${group < 0 ? 7 : group}`);
  element.style.color = group < 10 ? "" : `hsl(${group * 137.5} 65% ${30 + (group % 3) * 12}%)`;
}

function colourMarkers(mode) {
  const getClass = ({ row, panel }) => (points.labels[row] >= 0 ? points.labels[row] : panel.predictions[row]);
  const getGroup = mode === "class" ? getClass : ({ row }) => Number(points.real[row]);
  for (const marker of markers) {
    marker.circle.setAttribute("class", points.real[marker.row] ? "real" : "simulated");
    setGroupColour(marker.circle, getGroup(marker));
  }
  getElement("legend").replaceChildren();
  const names = mode === "class" ? points.classes : [`${points.domains[0]} (rings)`, `${points.domains[1]} (filled)`];
  names.forEach((name, group) => {
    const entry = appendElement(getElement("legend"), "button", { "aria-pressed": false });
    setGroupColour(appendElement(entry, "i"), group);
    entry.append(name);
    entry.onclick = () => {
      const isHighlighted = entry.getAttribute("aria-pressed") === "false";
      for (const button of getElement("legend").children)
        button.setAttribute("aria-pressed", isHighlighted && button === entry);
      for (const marker of markers)
        marker.circle.classList.toggle("faded", isHighlighted && getGroup(marker) !== group);
    };
  });
}

// Show the tooltip of `marker`, or hide it if `marker` is null.
function selectMarker(marker) {
  const tooltip = getElement("tooltip");
  selectedMarker?.circle.classList.remove("selected");
  selectedMarker = marker;
  tooltip.hidden = !marker;
  if (!marker) return;
  const { spriteColumns, classes } = points,
    { row, panel, circle } = marker,
    cell = points.cells[row];
  const formatOffset = index => `${(100 * index) / Math.max(1, spriteColumns - 1)}%`;
  const formatLabel = (title, label) => (label >= 0 ? [`${title}: ${classes[label]}`] : []);
  circle.classList.add("selected");
  getElement("thumbnail").style.backgroundPosition =
    `${formatOffset(cell % spriteColumns)} ${formatOffset(Math.floor(cell / spriteColumns))}`;
  getElement("details").textContent = [
    points.domains[Number(points.real[row])],
    ...formatLabel("label", points.labels[row]),
    ...formatLabel("predicted", panel.predictions[row]),
    points.paths[row],
  ].join("\n");
  const { x, y } = circle.getBoundingClientRect(),
    { clientWidth, clientHeight } = document.documentElement;
  tooltip.style.left = `${Math.max(0, Math.min(x + 16, clientWidth - tooltip.offsetWidth - 4))}px`;
  tooltip.style.top = `${Math.max(0, y + 20 + tooltip.offsetHeight < clientHeight ? y + 16 : y - 10 - tooltip.offsetHeight)}px`;
}

for (const panel of points.panels) {
  const figure = appendElement(getElement("panels"), "figure");
  appendElement(figure, "figcaption", {}, panel.title);
  const viewBox = `${-MARGIN} ${-MARGIN} ${WIDTH + 2 * MARGIN} ${HEIGHT + 2 * MARGIN}`;
  const svg = appendElement(figure, "svg", { viewBox, tabindex: 0, role: "img", "aria-label": panel.title });
  const panelMarkers = panel.coordinates.map(([unitX, unitY], row) => {
    const [x, y] = [unitX * WIDTH, unitY * HEIGHT];
    return { row, panel, x, y, circle: appendElement(svg, "circle", { cx: x, cy: y, r: 3 }) };
  });
  markers.push(...panelMarkers.sort((a, b) => a.x - b.x));
  // Touch input is imprecise, so select the nearest marker within HIT_RADIUS.
  svg.onpointermove = svg.onclick = event => {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const getDistance = marker =>
      marker.circle.classList.contains("faded") ? Infinity : Math.hypot(marker.x - x, marker.y - y);
    const nearest = panelMarkers.reduce((best, marker) => (getDistance(marker) < getDistance(best) ? marker : best));
    selectMarker(getDistance(nearest) < HIT_RADIUS ? nearest : null);
  };
  // A touch fires pointerleave as soon as it ends, which must not hide the tooltip.
  svg.onpointerleave = event => event.pointerType === "mouse" && selectMarker(null);
  svg.onblur = () => selectMarker(null);
  svg.onkeydown = event => {
    const offset = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (offset) selectMarker(panelMarkers.at((panelMarkers.indexOf(selectedMarker) + offset) % panelMarkers.length));
    if (event.key === "Escape") selectMarker(null);
  };
}
addEventListener("scroll", () =>
  selectMarker(selectedMarker?.circle.ownerSVGElement.matches(":focus-visible") ? selectedMarker : null),
);
addEventListener("pointerdown", event => event.target.closest("#panels svg") || selectMarker(null));
getElement("thumbnail").style.background = `url(${points.sprite}) 0 0 / ${100 * points.spriteColumns}%`;
for (const radio of document.getElementsByName("colour")) radio.onchange = () => colourMarkers(radio.value);
colourMarkers("domain");
