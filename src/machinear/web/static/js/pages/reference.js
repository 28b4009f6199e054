// The HTTP API reference, generated from its OpenAPI description.

import { buildUrl, getJson } from "../api.js";
import { createIcon, h, setChildren } from "../dom.js";
import { renderCard, renderHeading, renderTable } from "../widgets.js";

/** Renders `backticked` parts as code. */
const renderText = (text = "") => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

function listInputs({ parameters = [], requestBody }, schemas) {
  const schema = requestBody?.content["application/json"]?.schema;
  const { properties = {}, required = [] } = schemas[schema?.$ref?.split("/").at(-1)] ?? {};
  const inputs = [
    ...parameters
      .filter((parameter) => parameter.in === "query")
      .map((parameter) => [parameter.name, "query", parameter.required, parameter.description]),
    ...Object.entries(properties).map(([name, { description }]) => [
      name,
      "JSON body",
      required.includes(name),
      description,
    ]),
    ...(requestBody && !schema ? [["body", "bytes", true, requestBody.description]] : []),
  ];
  return inputs.map(([name, location, isRequired, text]) => [
    h("code", name),
    isRequired ? `${location}, required` : location,
    renderText(text),
  ]);
}

export default async function showReferencePage(page) {
  const { paths, components } = await getJson("openapi.json");
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, route]) => ({ path, method, ...route })),
  );
  const renderRoute = (route) => {
    const inputs = listInputs(route, components.schemas);
    const summary = h(
      "summary",
      h("span.method", { class: route.method }, route.method),
      h("code", route.path),
      h("small", route.summary),
    );
    return h(
      "details.route",
      summary,
      h("p", renderText(route.description)),
      inputs.length > 0 && renderTable(["Name", "Where", ""], inputs),
    );
  };
  const example = `curl --data-binary @take.wav ${new URL(buildUrl("models", "NAME", "predict"), location)}`;
  const tokenHint = renderText("If the server has a token, add the header `Authorization: Bearer TOKEN`.");
  const actions = h(
    "a.button",
    { href: buildUrl("openapi.json"), download: "openapi.json" },
    createIcon("download"),
    "OpenAPI description",
  );
  setChildren(
    page,
    renderHeading("HTTP API", { below: "Everything on these pages is open to your own programs.", actions }),
    renderCard("Run a model on a recording", h("pre", example), h("p.muted", tokenHint)),
    [...Map.groupBy(routes, (route) => route.tags[0])].map(([tag, group]) => renderCard(tag, group.map(renderRoute))),
  );
}
