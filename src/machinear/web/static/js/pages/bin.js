// The recycle bin: restoring entries, or deleting them permanently.

import { buildUrl, getJson, sendJson } from "../api.js";
import { buildLink, h, openDialog, setChildren, showToast } from "../dom.js";
import { capitalize, formatBytes, formatCount, formatTimestamp } from "../format.js";
import { renderCrumb, renderEmptyState, renderHeading } from "../widgets.js";

export async function restoreEntry({ id, kind, name }) {
  const restored = await sendJson("POST", buildUrl("bin", id, "restore"));
  if (kind === "labels") showToast(`The label file of ${restored.name} is back.`);
  else
    showToast(
      restored.name === name ? `${name} is back.` : `${name} is back as ${restored.name}, because its name is taken.`,
    );
}

export default async function showBinPage(page) {
  const entries = await getJson("bin");
  const reloadPage = () => showBinPage(page);
  const confirmErasure = (selected) => {
    const eraseEntries = async () => {
      dialog.close();
      for (const { id } of selected) await sendJson("DELETE", buildUrl("bin", id));
      await reloadPage();
    };
    const subject = selected.length > 1 ? formatCount(selected.length, "item") : selected[0].name;
    const content = h(
      ".menu",
      h("p.muted", "This cannot be undone."),
      h("button.bad", { onclick: eraseEntries }, "Delete for good"),
    );
    const dialog = openDialog(`Delete ${subject} for good?`, content);
  };
  const renderEntry = (entry) => {
    const action = `${entry.replaced ? "replaced" : "deleted"} ${formatTimestamp(entry.time)}`;
    return h(
      ".line",
      h("div", h("b", entry.name), h("small", [capitalize(entry.kind), action, formatBytes(entry.bytes)].join(" · "))),
      h("button.small", { onclick: () => restoreEntry(entry).then(reloadPage) }, "Put back"),
      h("button.small.plain", { onclick: () => confirmErasure([entry]) }, "Delete"),
    );
  };
  const heading = renderHeading("Bin", {
    above: renderCrumb("Recordings", buildLink("recordings")),
    below: "What is deleted or replaced on these pages stays here until you empty it.",
    actions: entries.length > 0 && h("button", { onclick: () => confirmErasure(entries) }, "Empty the bin"),
  });
  page.classList.add("narrow");
  setChildren(
    page,
    heading,
    entries.length ? h(".card.list", entries.map(renderEntry)) : renderEmptyState("bin", "The bin is empty", ""),
  );
}
