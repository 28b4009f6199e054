"""Simulated controllers: ``python controllers.py opcua|modbus PORT [IDENTITY_DIRECTORY]``.

Each line of standard input is a JSON object with new values.
"""

import asyncio
import json
import struct
import sys
from pathlib import Path

MAX_NODES_PER_READ = 2


async def read_updates():
    while True:
        line = await asyncio.to_thread(sys.stdin.readline)
        if not line:
            return
        yield json.loads(line)


async def serve_opcua(port, identity_directory=None):
    """With an `identity_directory`, the server requires encryption and the credentials me:s3cret."""
    from asyncua import Server, ua
    from asyncua.common.utils import ServiceError
    from asyncua.crypto.permission_rules import User, UserRole

    class UserManager:
        def get_user(self, _server, username=None, password=None, certificate=None):
            return User(UserRole.User) if not identity_directory or (username, password) == ("me", "s3cret") else None

    server = Server(user_manager=UserManager())
    await server.init()
    server.set_endpoint(f"opc.tcp://127.0.0.1:{port}")
    server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
    if identity_directory:
        server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
        await server.load_certificate(Path(identity_directory, "certificate.der"))
        await server.load_private_key(Path(identity_directory, "key.pem"))
    index = await server.register_namespace("urn:mill")
    nodes = {}
    for name, value in {"Spindle.Speed": 1480.0, "Mode": 2, "Running": True, 2**32 - 1: 600.0}.items():
        names = (ua.NodeId(name, index), ua.QualifiedName(str(name), index))
        nodes[name] = await server.nodes.objects.add_variable_with_id(*names, ua.Variant.from_python(value))
    limit_node = server.get_node(ua.NodeIds.Server_ServerCapabilities_OperationLimits_MaxNodesPerRead)
    await limit_node.write_value(MAX_NODES_PER_READ, ua.VariantType.UInt32)
    read = server.iserver.attribute_service.read

    def read_with_limit(parameters, **options):
        if len(parameters.NodesToRead) > MAX_NODES_PER_READ:
            raise ServiceError(ua.StatusCodes.BadTooManyOperations)
        return read(parameters, **options)

    uncertain = ua.DataValue(ua.Variant.from_python(1480.0), ua.StatusCode(ua.StatusCodes.UncertainLastUsableValue))
    async with server:
        server.iserver.attribute_service.read = read_with_limit
        async for update in read_updates():
            for name, value in update.items():
                await nodes[name].write_data_value(uncertain if value is None else ua.DataValue.from_python(value))


async def serve_modbus(port):
    """Serve unit 7."""
    from pymodbus.server import ModbusTcpServer
    from pymodbus.simulator import DataType, SimData, SimDevice

    high, low = struct.unpack(">HH", struct.pack(">f", 1234.5))
    holding = [14800, high, low, low, high, 65536 - 900, 0b100, 0, 0x44B9, 0, 0, 5, 0x7FFF, 0xB944, 0]

    async def handle_request(function_code, _first, _address, _count, registers, _written):
        assert function_code in (1, 2, 3, 4), "only reading is allowed"
        if function_code == 3:
            registers[: len(holding)] = holding

    bits = [[SimData(0, values=values, datatype=DataType.BITS)] for values in ([False, True], [True, False])]
    registers = [[SimData(0, values=values, datatype=DataType.UINT16)] for values in (holding, [600])]
    device = SimDevice(7, (*bits, *registers), action=handle_request)
    await ModbusTcpServer(device, address=("127.0.0.1", int(port))).serve_forever(background=True)
    async for update in read_updates():
        for address, value in update.items():
            holding[int(address)] = value


if __name__ == "__main__":
    asyncio.run({"opcua": serve_opcua, "modbus": serve_modbus}[sys.argv[1]](*sys.argv[2:]))
