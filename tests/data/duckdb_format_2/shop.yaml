# The contract of the source shop. Each `schema` is JSON Schema, and is meant to be edited.
# `tapgate sync` enforces this file, and `tapgate contract diff shop` compares it with the source.
version: 1
contract: freeze-and-discard

tables:
  carts:
    stream: carts
    keys: [id]
    schema:
      type: object
      properties:
        id: {type: integer}
        address:
          type: [object, "null"]
          properties:
            city: {type: [string, "null"]}
        lines:
          type: [array, "null"]
          items:
            type: object
            properties:
              sku: {type: [string, "null"]}

  events:
    stream: events
    keys: [id]
    schema:
      type: object
      properties:
        id: {type: integer}
        day: {type: string, format: date}

  orders:
    stream: orders
    keys: [id]
    schema:
      type: object
      properties:
        id: {type: integer}
        placedAt: {type: [string, "null"], format: date-time}
        status: {type: string, enum: [paid, shipped]}
        total: {type: [string, "null"], format: "decimal(38,9)"}
        units: {type: [integer, "null"]}

  parcels:
    stream: parcels
    keys: [id]
    schema:
      type: object
      properties:
        id: {type: integer}
        address:
          type: [object, "null"]
          properties:
            city: {type: [string, "null"]}
        lines:
          type: [array, "null"]
          items:
            type: object
            properties:
              sku: {type: [string, "null"]}
