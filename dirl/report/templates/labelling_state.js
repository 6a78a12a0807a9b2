// The labelling state, its persistence in localStorage, and the results computed from it.
const pageData = JSON.parse(getElement("data").textContent);
const SKIPPED = -1;
// `dropped` lists the rows that do not get `label`, and `photoLabels` has their own labels by row.
const createAnswers = queries => queries.map(({ answer }) => ({ label: answer, dropped: [], photoLabels: {} }));
let state = {
  tab: "groups",
  index: { groups: 0, spot: 0 },
  groups: createAnswers(pageData.groups),
  spot: createAnswers(pageData.spot),
};

// localStorage can be unavailable for a file URL, or full.
function accessStorage(callback) {
  try {
    callback(localStorage, `dirl ${pageData.key}`);
  } catch {
    getElement("storage-warning").hidden = false;
  }
}
const loadState = () => accessStorage((storage, key) => (state = JSON.parse(storage.getItem(key)) ?? state));
const saveState = () => accessStorage((storage, key) => storage.setItem(key, JSON.stringify(state)));
const isLabel = label => label !== null && label !== SKIPPED;

// Return the spot-check accuracy, with its Wilson interval.
function scoreSpotCheck() {
  const count = state.spot.filter(({ label }) => isLabel(label)).length,
    z = pageData.z;
  const correctCount = state.spot.filter(({ label }, index) => label === pageData.spot[index].ranked_labels[0]).length;
  const centre = correctCount + z ** 2 / 2,
    halfWidth = z * Math.sqrt((correctCount * (count - correctCount)) / count + z ** 2 / 4);
  return {
    count,
    correctCount,
    low: Math.max(0, centre - halfWidth) / (count + z ** 2),
    high: (centre + halfWidth) / (count + z ** 2),
  };
}

// Each character of a cell represents one byte. A row with an empty label marks its photo as skipped in later rounds.
// A dropped photo without a label of its own has no row, so it can appear in a later group.
function buildCsv() {
  const rows = [pageData.header];
  for (const tab of ["groups", "spot"]) {
    state[tab].forEach((answer, index) => {
      for (const row of pageData[tab][index].rows) {
        const isDropped = isLabel(answer.label) && answer.dropped.includes(row),
          label = answer.photoLabels[row] ?? (isDropped ? null : answer.label);
        if (label === null) continue;
        const cells = [...pageData.photos[row].cells, ""],
          column = tab === "spot" ? cells.length - 1 : pageData.labelColumn;
        if (isLabel(label)) cells[column] = pageData.labels[label].cell;
        rows.push(cells);
      }
    });
  }
  const text = rows.map(cells => `${cells.join(",")}\r\n`).join(""),
    bom = /[\x80-\xff]/.test(text) ? "\xef\xbb\xbf" : "";
  const labelCount = rows.slice(1).filter(cells => cells[pageData.labelColumn]).length;
  return {
    labelCount,
    file: new Blob([Uint8Array.from(bom + text, byte => byte.charCodeAt(0))], { type: "text/csv" }),
  };
}
