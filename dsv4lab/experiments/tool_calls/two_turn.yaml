tools:
  get_locker_code:
    about: Look up the code of a locker.
    arguments:
      locker: {type: integer, description: The locker's number.}
  get_parcel_status:
    about: Find the tracking number of the parcel that is on its way to a city.
    arguments:
      city: The destination.

examples:
  - {ask: "What is the code of locker 7?", name: get_locker_code, arguments: {locker: 7}, result: "1593"}
  - ask: What is the tracking number of the parcel for Oslo?
    name: get_parcel_status
    arguments: {city: Oslo}
    result: "204817"

cases:
  locker:
    ask: What is the code of locker 12?
    call: {get_locker_code: {locker: [12]}}
    result: "4826"
  parcel:
    ask: What is the tracking number of the parcel for Lisbon?
    call: {get_parcel_status: {city: [Lisbon]}}
    result: "739150"
