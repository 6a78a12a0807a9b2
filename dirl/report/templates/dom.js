const getElement = id => document.getElementById(id);

// `text` is set as textContent, so user-supplied names are never parsed as HTML.
function appendElement(parent, name, attributes = {}, text = "") {
  const namespace = name === "svg" || name === "circle" ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const element = parent.appendChild(document.createElementNS(namespace, name));
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}
