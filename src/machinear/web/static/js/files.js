// Renaming and deleting recordings and models, and uploading side files.

import { buildUrl, sendFile, sendJson } from "./api.js";
import { createIcon, h, openDialog, showToast } from "./dom.js";
import { promptForName } from "./widgets.js";

/** The suffixes of text files that can belong to a recording, in the server's order of precedence for labels. */
export const SIDE_FILE_SUFFIXES = [".txt", ".textgrid", ".tsv", ".lab", ".csv", ".json"];

/** Returns the index of a file's suffix in SIDE_FILE_SUFFIXES, or -1. */
export const getSideFileRank = ({ name }) =>
  SIDE_FILE_SUFFIXES.findIndex((suffix) => name.toLowerCase().endsWith(suffix));

export const uploadLabelFile = (file, { path, id }) =>
  sendFile("PUT", buildUrl("label-files", path, { id, name: file.name }), file);

/**
 * Returns a button that offers to rename or delete `name` in `collection`, which is "recordings" or "models".
 * `beforeChange` may refuse by throwing. `onChange` gets the new name, or null after deletion.
 */
export function createFileMenu(collection, name, { id, beforeChange = () => {}, onChange, listExtraItems = () => [] }) {
  const address = buildUrl(collection, name, { id });
  const renameFile = async (to) => {
    if (to === name) return;
    await beforeChange();
    await sendJson("PATCH", address, { to });
    onChange(to);
  };
  const deleteFile = async () => {
    await beforeChange();
    await sendJson("DELETE", address);
    showToast([`${name} is now in the `, h("a", { href: "#/bin" }, "bin"), "."]);
    onChange(null);
  };
  const promptForRename = () => promptForName(`Rename ${name}`, name, "Use this name", renameFile);
  const openMenu = () => {
    const items = [
      listExtraItems(),
      h("button", { onclick: promptForRename }, createIcon("pencil"), "Rename or move"),
      h("button", { onclick: deleteFile }, createIcon("bin"), "Move to the bin"),
    ];
    const dialog = openDialog(name, h(".menu", { onclick: () => dialog.close() }, items));
  };
  return h(
    "button.tool",
    { "aria-label": `More for ${name}`, title: "Rename, delete…", onclick: openMenu },
    createIcon("dots"),
  );
}
