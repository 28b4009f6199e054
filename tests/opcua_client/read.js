// Reads the monitor's OPC UA server with node-opcua, which shares no code with it.
//   node read.js URL CERTIFICATE_DIRECTORY [USER PASSWORD]
// Prints one line of JSON for each value and event, until it is killed.
const ua = require("node-opcua-client");
const { OPCUACertificateManager } = require("node-opcua-certificate-manager");

const [url, rootFolder, userName, password] = process.argv.slice(2);
const FIELDS = ["EventId", "SourceName", "Message", "Severity", "Time", "2:Transition", "2:Kind", "2:Active", "2:AlarmId"];
const printLine = (line) => console.log(JSON.stringify(line));

async function listVariables(session, nodeId, path) {
  const { references } = await session.browse({ nodeId, referenceTypeId: "HierarchicalReferences", includeSubtypes: true, resultMask: 63 });
  const variables = [];
  for (const node of references.filter((reference) => reference.nodeId.namespace === 2)) {
    const childPath = [...path, node.browseName.name];
    if (node.nodeClass === ua.NodeClass.Variable) variables.push([childPath.join("/"), node.nodeId]);
    else variables.push(...(await listVariables(session, node.nodeId, childPath)));
  }
  return variables;
}

async function main() {
  const client = ua.OPCUAClient.create({
    clientCertificateManager: new OPCUACertificateManager({ rootFolder, automaticallyAcceptUnknownCertificate: true }),
    securityMode: userName ? "SignAndEncrypt" : "None",
    securityPolicy: userName ? "Basic256Sha256" : "None",
    endpointMustExist: false,
  });
  await client.connect(url);
  const session = await client.createSession(userName && { type: ua.UserTokenType.UserName, userName, password });
  const subscription = await session.createSubscription2({ requestedPublishingInterval: 50, publishingEnabled: true });
  const monitorNode = (nodeId, attributeId, filter) =>
    subscription.monitor({ nodeId, attributeId }, { samplingInterval: 0, queueSize: 1000, filter }, ua.TimestampsToReturn.Both);

  for (const nodeId of ["i=2253", "ns=2;s=m1"]) {
    (await monitorNode(nodeId, ua.AttributeIds.EventNotifier, ua.constructEventFilter(FIELDS))).on("changed", (values) =>
      printLine({ event: nodeId, ...Object.fromEntries(FIELDS.map((name, n) => [name, values[n].value?.text ?? values[n].value])) }),
    );
  }
  for (const [path, nodeId] of await listVariables(session, "i=85", [])) {
    const printValue = ({ value, statusCode, sourceTimestamp }) =>
      printLine({ path, value: value.value, status: statusCode.name, time: sourceTimestamp / 1000 });
    (await monitorNode(nodeId, ua.AttributeIds.Value)).on("changed", printValue);
    printValue(await session.read({ nodeId }));
  }
  const value = { value: { dataType: "String", value: "x" } };
  printLine({ write: (await session.write({ nodeId: "ns=2;s=m1/State", attributeId: ua.AttributeIds.Value, value })).name });
}

main().catch((error) => {
  printLine({ error: error.message });
  process.exit(1);
});
